//! VMs as the daemon sees them: how it gets a worker, brings a guest up in it, and talks to both.

mod builds;
mod claim;
mod client;
mod connection;
mod ending;
pub mod execution;
mod launcher;
mod network;
mod output;
mod platform;
pub(crate) mod saving;
mod system;
pub mod tasks;
mod worker;
mod workers;

pub use builds::MeasuredVm;
pub use claim::Claim;
pub use client::{VisitToken, WorkerClient};
pub use ending::Ending;
pub use launcher::{Equipment, Launcher, OpenedVolume, Start};
pub use output::{CommandEvent, Following, OwnedCommand};
pub use platform::{Platform, Urgency};
pub use system::System;
pub use worker::Worker;
