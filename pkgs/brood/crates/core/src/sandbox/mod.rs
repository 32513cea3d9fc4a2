//! Sandboxes, from their creation to their removal.
//!
//! Each has a [`machine`] that decides, and one task that drives it. That task alone holds the sandbox's worker and
//! writes its records. Everybody else has a [`Handle`], to read what the task last showed and to send it requests.

mod birth;
mod checkpoint_recovery;
mod checkpoint_steps;
pub mod checkpoints;
pub mod connections;
pub mod copies;
pub mod create;
mod describe;
mod driver;
mod effects;
mod handle;
mod history;
mod lease;
pub mod log;
mod machine;
pub mod measuring;
mod model;
mod parts;
mod ports;
pub mod previews;
pub mod recovery;
mod registry;
mod relay;
mod runs;
pub mod samples;
mod steps;
mod stored;
pub mod transfer;
pub mod tunnel;
mod undo_steps;
mod view;
pub mod volume_content;
mod volume_vms;
pub mod volumes;

pub use describe::describe;
pub use handle::{Handle, Turn};
pub use model::{PausedBy, Profile, Sandbox, Status, unknown};
pub use parts::Sandboxes;
pub use registry::Registry;
pub use runs::RunGuard;
