//! `/v1`: the adapter for brood's own API.

mod answer;
mod attachment;
mod background;
mod backups;
mod builds;
mod cells;
mod checkpoints;
mod commands;
mod description;
mod files;
mod fleet;
mod host;
mod keys;
mod lifecycle;
mod network;
mod routes;
mod sandboxes;
mod stranded;
mod tar_end;
mod templates;
mod volumes;

pub use description::description;
pub use routes::{metrics_router, refuse_all, router};
