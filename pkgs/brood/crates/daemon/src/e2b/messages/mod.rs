//! The JSON of the API for sandboxes and templates. Builds and envd have their messages beside their handlers.

pub mod lifecycle;
pub mod logs;
pub mod metrics;
pub mod network;
pub mod sandboxes;
pub mod tags;
pub mod templates;
