//! The work that concerns the host as a whole, and so spans keys, templates and sandboxes.

pub mod backups;
pub mod checks;
pub mod drain;
pub mod owners;
pub mod readiness;
mod shortage;
pub mod space;
pub mod uptime;
