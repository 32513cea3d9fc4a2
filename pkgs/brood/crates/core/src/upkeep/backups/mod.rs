//! Backing a host up, and bringing users' data onto one.

mod archive;
mod backup;
mod restore;

pub use backup::back_up;
pub use restore::{import, restore};
