//! Templates: from a request to an image, its disks and its snapshot, and the catalog that pools subscribe to.

pub mod build;
mod catalog;
mod changes;
mod declared;
mod dockerfile;
pub(crate) mod images;
mod job;
pub(crate) mod launch;
pub mod progress;
pub(crate) mod pulls;
pub mod recipe;
mod rehearsals;
pub mod requests;
mod snapshots;
pub(crate) mod startup;
pub mod tags;
mod template;
pub mod uploads;

pub use catalog::{Catalog, Entry};
pub use changes::Templates;
pub use declared::Declared;
pub use snapshots::Snapshots;
pub use template::Template;
