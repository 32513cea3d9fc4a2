//! A guest's memory in files. It knows nothing of KVM, so the daemon can read what a worker wrote.
//!
//! | file | holds |
//! |---|---|
//! | the base | all of the memory at some time, with each page at its own offset and holes for zeros |
//! | up to [`MAX_DIFFS`] diffs | pages that have changed since, back to back |
//! | the map | which pages lie in which diff, and where. Every other page is the base's. |
//!
//! A base with no diffs needs no map, and is called whole. No file changes once it is written, so saves share them: each
//! save adds one diff and a new map.

mod diff;
mod live;
mod map;
mod pages;
mod saved;
#[cfg(test)]
mod tests;
mod whole;

pub use diff::Plan;
pub use live::LiveMemory;
pub use map::{MAX_DIFFS, Run};
pub use pages::{PAGE, PAGES_PER_PIECE, PageSet};
pub use saved::SavedMemory;
pub use whole::write_whole;
