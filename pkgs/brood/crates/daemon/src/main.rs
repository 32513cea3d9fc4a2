//! The program `brood-daemon`: its arguments, its log and its signals.

use anyhow::Result;
use brood_api::BuildTemplate;
use brood_core::templates::build::import_offline;
use brood_core::vm::System;
use brood_daemon::server::{self, Daemon};
use clap::{Parser, Subcommand};
use sd_notify::NotifyState;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};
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

fn run(arguments: Arguments) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match arguments.action {
        Action::Serve => runtime.block_on(serve(&arguments.config)),
        Action::Import { state_dir, name, image } => {
            let request = BuildTemplate { name: Some(name), image, ..BuildTemplate::default() };
            Ok(runtime.block_on(import_offline(&state_dir, request))?)
        }
        Action::Openapi => {
            println!("{}", brood_daemon::description().to_pretty_json()?);
            Ok(())
        }
    }
}

/// Returns only if it fails before it has touched a worker.
async fn serve(config: &Path) -> Result<()> {
    let listeners = server::take_listeners()?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    raise_descriptor_limit()?;
    let daemon = match Daemon::start(config, System::platform).await {
        Ok(daemon) => daemon,
        Err(error) => {
            server::refuse_briefly(listeners, format!("the daemon cannot start: {error}")).await;
            eprintln!("brood-daemon: {error}");
            // It may have adopted workers by now, which must outlive it just as below.
            std::process::exit(1)
        }
    };
    sd_notify::notify(&[NotifyState::Ready])?;
    let serving = tokio::spawn(server::serve(listeners, daemon.clone()));
    loop {
        tokio::select! {
            _ = terminate.recv() => break,
            _ = hang_up.recv() => {
                let _ = NotifyState::monotonic_usec_now().and_then(|now| sd_notify::notify(&[NotifyState::Reloading, now]));
                daemon.reload().await;
                let _ = sd_notify::notify(&[NotifyState::Ready]);
            }
        }
    }
    daemon.stop(serving).await;
    // Not by returning: dropping a worker's handle kills it, and these are to outlive us.
    std::process::exit(0)
}

/// Each worker takes two descriptors, and each client one.
fn raise_descriptor_limit() -> Result<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
