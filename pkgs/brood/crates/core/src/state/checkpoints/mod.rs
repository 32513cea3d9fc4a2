//! The folder `checkpoints/`, which has a folder for each sandbox that has checkpoints, and in that one for each of them.
//!
//! A checkpoint's folder has the files of a pause, as [`crate::state::saved`] lists them, and its own record. It is
//! synced before it gets its name, and never changes afterwards. No row names it, so taking one writes nothing to the
//! database. The first release does not look into this folder.
//!
//! No guest is loaded from here. A rollback links a checkpoint's files into `saved/`, and the sandbox is then paused
//! with them. The newest checkpoint is linked there too, as the last pause that a crash goes back to.

pub mod files;
mod list;
mod room;

pub use list::{Checkpoint, Checkpoints, MAX_CHECKPOINTS};
