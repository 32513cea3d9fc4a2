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
//! position. So released messages never change: add a variant at the end and raise the protocol's
//! version, which each side states before anything else.

pub mod agent;
pub mod api;
pub mod command;
pub mod fds;
pub mod files;
pub mod frame;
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
