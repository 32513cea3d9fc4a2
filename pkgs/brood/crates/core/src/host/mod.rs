//! The host's settings, and the shares of it that keys and sandboxes get.

pub(crate) mod boot_files;
pub mod bulk;
pub mod capacity;
pub(crate) mod disk_share;
pub mod events;
pub mod gauges;
pub mod keys;
pub mod metrics;
mod parts;
mod placement;
pub mod policy;
pub mod quotas;
pub mod service;
pub mod settings;
pub mod stopping;
pub mod tokens;

pub use parts::Host;
