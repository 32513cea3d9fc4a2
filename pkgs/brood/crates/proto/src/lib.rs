//! What crosses a socket between brood's processes.
//!
//! | module | between |
//! |---|---|
//! | [`api`], [`stream`] | clients and the daemon |
//! | [`zygote`] | the daemon and the zygote |
//! | [`net`] | the daemon and `brood-net` |
//! | [`worker`] | the daemon and a worker |
//! | [`agent`], [`command`], [`task`], [`parcel`] | a worker and its guest's agent |
//!
//! The internal protocols are [`frame`]s of postcard, which identifies variants and fields by
//! position. Workers outlive daemons and paused guests outlive workers, in updates and in rollbacks, so:
//!
//! - A released message never changes. A new one is a variant at the end, and raises the protocol's version.
//! - Workers and agents state their version first, and every version is accepted.
//! - A newer message goes only to a peer whose version has it, or in answer to a newer message.
//! - A worker refuses a call that it does not know, and goes on.

pub mod agent;
pub mod api;
pub mod command;
pub mod fds;
pub mod files;
pub mod frame;
pub mod lenient;
pub mod limits;
pub mod name;
pub mod net;
pub mod parcel;
pub mod policy;
pub mod reference;
pub mod stream;
pub mod task;
pub mod worker;
pub mod zygote;
