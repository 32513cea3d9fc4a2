//! What lasts: the database, the files in the state folder, and the records in both.

pub(crate) mod checkpoints;
pub mod db;
pub mod defaults;
pub(crate) mod disks;
#[cfg(test)]
mod fuzz;
pub mod ingress;
pub(crate) mod kept;
pub mod label;
pub mod names;
pub(crate) mod pins;
pub mod record;
#[cfg(test)]
pub(crate) mod released;
pub(crate) mod saved;
pub mod spec;
pub(crate) mod stamps;
pub mod store;
pub mod volumes;
