//! The program `brood-daemon`: its arguments and its log.

use anyhow::Result;
use brood_api::BuildTemplate;
use brood_core::templates::build::import_offline;
use clap::{Parser, Subcommand};
use std::path::PathBuf;
use std::process::ExitCode;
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
    match arguments.action {
        Action::Serve => brood_daemon::server::run(&arguments.config),
        Action::Import { state_dir, name, image } => {
            let request = BuildTemplate { name: Some(name), image, ..BuildTemplate::default() };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            Ok(runtime.block_on(import_offline(&state_dir, request))?)
        }
        Action::Openapi => {
            println!("{}", brood_daemon::description().to_pretty_json()?);
            Ok(())
        }
    }
}
