//! The folder `kept/`, which has a second name for the files of each paused sandbox and each template that a user made.
//!
//! The store deletes whatever no record needs. An [`entry`] here goes only when its user removes or replaces it. So
//! the files outlast a lost database, and a resumed sandbox keeps its last pause, also across a rollback to a release
//! that knows nothing of this folder.
//!
//! The database lists the entries that it has heard of. One that it lists and that no row needs was removed by its
//! user, unless its row was that of a crashed sandbox. Any other that no row needs is unclaimed, and stays until an
//! operator takes it back in or discards it.

pub mod entry;
mod keeper;
mod startup;
#[cfg(test)]
mod tests;

pub use entry::{KeptItem, sandbox_subject, template_subject};
pub use keeper::{Keeper, link_checkpoint_into_store};
