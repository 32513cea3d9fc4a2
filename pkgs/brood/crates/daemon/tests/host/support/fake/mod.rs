//! All that lies below the daemon, faked: the zygote, `brood-net`, workers and their guests.
//!
//! Each worker is a thread that speaks the real protocol on its real socket. It belongs to the [`Machine`], and so it
//! outlives any daemon.

mod commands;
mod files;
mod guest;
mod interpreter;
mod machine;
mod memory;
mod platform;
mod session;
mod tasks;
mod volume;
mod worker;

pub use machine::{Machine, Trap};
pub use platform::FakePlatform;
