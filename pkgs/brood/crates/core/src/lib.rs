//! All that the daemon does, apart from speaking HTTP.
//!
//! Each module imports only from those below it:
//!
//! | module | holds |
//! |---|---|
//! | [`upkeep`] | what concerns the whole host: start-up, drains, backups, shortages |
//! | [`Core`] | all the parts, put together |
//! | [`sandbox`] | each sandbox's machine and driver, and the requests that make and copy sandboxes |
//! | [`pools`] | the warm pools, and the ladder that a create goes down |
//! | [`templates`] | builds, images and snapshots |
//! | [`vm`] | the clients of the zygote, the network and workers, and the way to bring a VM up |
//! | [`host`] | settings, capacity, keys, quotas and events |
//! | [`state`] | the database, the files, and their records |
//!
//! All tasks share one thread, so a hand-out wakes no other. Whatever can block on the disk goes to tokio's blocking
//! threads, and heavy streams of bytes go to those of [`host::bulk`]. A change that must not be left half-done runs as
//! a task of its own, so callers may drop any future.

pub mod clock;
pub mod error;
mod error_sources;
pub mod host;
mod parts;
pub mod pools;
pub mod sandbox;
pub mod state;
pub mod support;
pub mod templates;
pub mod upkeep;
pub mod vm;

pub use error::{Context, Detail, Error, Result};
pub use parts::Core;
