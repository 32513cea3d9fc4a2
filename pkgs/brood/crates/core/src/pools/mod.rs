//! The warm pools, and the ladder by which a create gets a VM from them or makes one.

mod driver;
pub mod ladder;
mod report;
mod targets;

pub use driver::Pools;
