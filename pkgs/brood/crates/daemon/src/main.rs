//! The daemon: the API, templates, pools and leases. It is not root and does not link the VMM.
//!
//! To follow a request, read down: [`api`], [`create`], [`ladder`], [`pools`], [`launcher`],
//! [`worker`], [`zygote`]. All tasks share one thread, so a hand-out wakes no other; whatever can block on the
//! disk goes to tokio's blocking threads.

mod api;
mod build;
mod capacity;
mod checks;
mod commands;
mod connections;
mod create;
mod daemon;
mod db;
mod declared;
mod defaults;
mod disks;
mod dockerfile;
mod e2b;
mod error;
mod events;
mod fleet;
#[cfg(test)]
mod fuzz;
mod gate;
mod guest;
mod images;
mod kept;
mod keys;
mod label;
mod ladder;
mod launcher;
mod ledger;
mod lifecycle;
mod metrics;
mod network;
mod owners;
mod placement;
mod pools;
mod previews;
mod progress;
mod published;
mod pulls;
mod recovery;
#[cfg(test)]
mod released;
mod sandboxes;
mod saved;
mod server;
mod service;
mod settings;
mod shortage;
mod snapshots;
mod space;
mod stamps;
mod startup;
mod store;
mod tar_end;
mod tasks;
mod template;
mod templates;
mod transfer;
mod uploads;
mod volumes;
mod worker;
mod zygote;

use brood_api::BuildTemplate;
use clap::{Parser, Subcommand};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};
use tokio::io::{Interest, unix::AsyncFd};
use tracing_journald::{Priority, PriorityMappings};
use tracing_subscriber::{filter::LevelFilter, prelude::*};

#[derive(Parser)]
#[command(name = "brood-daemon", version, about)]
struct Arguments {
    #[arg(long, default_value = brood_config::DEFAULT_PATH)]
    config: PathBuf,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Serve the socket that systemd passes in
    Serve,
    /// Add a template to a state folder that no daemon is using. It needs no KVM, and makes no snapshot
    Import { state_dir: PathBuf, name: String, image: String },
    /// Print the OpenAPI description of /v1
    Openapi,
}

fn main() -> ExitCode {
    match std::env::var_os("JOURNAL_STREAM").and_then(|_| tracing_journald::layer().ok()) {
        Some(journal) => {
            let priorities = PriorityMappings { info: Priority::Informational, ..PriorityMappings::new() };
            let journal = journal.with_field_prefix(Some("BROOD".into())).with_priority_mappings(priorities);
            tracing_subscriber::registry().with(LevelFilter::INFO).with(journal).init();
        }
        None => tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init(),
    }
    let Err(error) = run(Arguments::parse()) else { return ExitCode::SUCCESS };
    eprintln!("brood-daemon: {error:#}");
    ExitCode::FAILURE
}

fn run(arguments: Arguments) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match arguments.action {
        Action::Serve => runtime.block_on(daemon::serve(&arguments.config)),
        Action::Import { state_dir, name, image } => {
            let request = BuildTemplate { name: Some(name), image, ..BuildTemplate::default() };
            runtime.block_on(build::import_offline(&state_dir, request))
        }
        Action::Openapi => {
            println!("{}", api::description().to_pretty_json()?);
            Ok(())
        }
    }
}

/// A task that panics leaves our maps whole, so the others carry on.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Lower-case hex digits from the kernel's generator.
fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .expect("a few bytes never fail");
    hex::encode(bytes)
}

/// This long from now, as the API writes times.
fn timestamp(ahead: std::time::Duration) -> String {
    humantime::format_rfc3339_millis(std::time::SystemTime::now() + ahead).to_string()
}

/// Lets tokio wait until `fd` is readable.
fn watch_readable(fd: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as its owner has it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}
