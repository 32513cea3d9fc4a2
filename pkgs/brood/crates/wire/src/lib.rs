//! The internal protocols between brood's processes. The public ones are in `brood_api`.
//!
//! | module | between |
//! |---|---|
//! | [`zygote`] | the daemon and the zygote |
//! | [`net`] | the daemon and `brood-net` |
//! | [`worker`], [`end`] | the daemon and a worker |
//! | [`agent`], [`command`], [`task`], [`volume`], [`parcel`] | a worker and its guest's agent |
//!
//! The protocols are [`frame`]s of postcard, which identifies variants and fields by
//! position. Workers outlive daemons and paused guests outlive workers, in updates and in rollbacks, so:
//!
//! - A released message never changes. A new one is a variant at the end, and raises the protocol's version.
//! - Workers and agents state their version first, and every version is accepted.
//! - A newer message goes only to a peer whose version has it, or in answer to a newer message.
//! - A worker refuses a call that it does not know, and goes on.

pub mod agent;
pub mod command;
pub mod end;
pub mod fds;
pub mod files;
pub mod frame;
pub mod limits;
pub mod net;
pub mod parcel;
pub mod task;
pub mod volume;
pub mod worker;
pub mod zygote;
