//! The command line of `brood compose`. The comments here are its help.

use super::commands::EnvOptions;
use anyhow::{Context, Result};
use clap::{Args, Subcommand};
use std::path::PathBuf;

#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pub project: ProjectOptions,
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Args)]
pub struct ProjectOptions {
    /// The Compose file; a further one is laid over it [default: compose.yaml, here or above]
    #[arg(short, long, value_name = "FILE")]
    file: Vec<PathBuf>,
    /// The project's name [default: COMPOSE_PROJECT_NAME, the file's name key, or the folder's name]
    #[arg(short, long, value_name = "NAME")]
    project_name: Option<String>,
    /// Take the file's variables from this, in place of .env
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Where relative paths start [default: the first file's folder]
    #[arg(long, value_name = "DIR")]
    project_directory: Option<PathBuf>,
    /// Also take the services that have this profile
    #[arg(long, value_name = "NAME")]
    profile: Vec<String>,
}

impl ProjectOptions {
    pub fn resolve(self) -> Result<brood_compose::Options> {
        let variables = std::env::vars_os();
        Ok(brood_compose::Options {
            files: self.file,
            name: self.project_name,
            env_files: self.env_file,
            project_directory: self.project_directory,
            profiles: self.profile,
            services: Vec::new(),
            current_directory: std::env::current_dir().context("cannot find the current folder")?,
            environment: variables
                .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
                .collect(),
        })
    }
}

#[derive(Subcommand)]
pub enum Action {
    /// Start the services that are new, have changed or have exited
    Up(Up),
    /// List the services, with their state, health and ports
    Ps {
        /// Print JSON
        #[arg(long)]
        json: bool,
        /// Include those that have exited, as happens by default
        #[arg(short, long)]
        all: bool,
        #[arg(value_name = "SERVICE")]
        services: Vec<String>,
    },
    /// Print the services' output
    Logs {
        /// Go on until they have exited
        #[arg(short, long)]
        follow: bool,
        /// Only this many lines of what each has written so far
        #[arg(short = 'n', long, value_name = "LINES")]
        tail: Option<usize>,
        /// Leave out the service's name before each line
        #[arg(long)]
        no_log_prefix: bool,
        #[arg(value_name = "SERVICE")]
        services: Vec<String>,
    },
    /// Run a command in a service's sandbox
    Exec(Exec),
    /// Stop the services and delete their sandboxes
    Down {
        /// Also delete the volumes that are not external
        #[arg(short, long)]
        volumes: bool,
        /// Include services that the file no longer has, as happens by default
        #[arg(long)]
        remove_orphans: bool,
    },
    /// Print the project as JSON, with its variables and defaults filled in; it needs no daemon
    Config {
        #[arg(value_name = "SERVICE")]
        services: Vec<String>,
    },
}

#[derive(Args)]
pub struct Up {
    /// Leave them running; without it, follow their output, and take them down at Ctrl-C
    #[arg(short, long)]
    pub detach: bool,
    /// Return once all are running or healthy; it implies -d
    #[arg(long)]
    pub wait: bool,
    /// Build first, as happens by default
    #[arg(long)]
    build: bool,
    /// Also replace those that have not changed
    #[arg(long)]
    pub force_recreate: bool,
    /// Replace the services that have unnamed volumes, and delete what those hold
    #[arg(short = 'V', long)]
    pub renew_anon_volumes: bool,
    /// Take down services that the file no longer has
    #[arg(long)]
    pub remove_orphans: bool,
    /// Only these, and what they depend on
    #[arg(value_name = "SERVICE")]
    pub services: Vec<String>,
}

#[derive(Args)]
pub struct Exec {
    /// Give the command no terminal, even if we have one
    #[arg(short = 'T', long, alias = "no-TTY")]
    pub no_tty: bool,
    /// Leave the command running in the background, and print its number
    #[arg(short, long)]
    pub detach: bool,
    #[command(flatten)]
    pub env: EnvOptions,
    /// The working directory [default: the service's]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// NAME or UID, optionally with :GROUP or :GID [default: the service's]
    #[arg(short, long)]
    pub user: Option<String>,
    // People type `-it` from habit.
    #[arg(short, long, hide = true)]
    interactive: bool,
    #[arg(short, long, hide = true)]
    tty: bool,
    pub service: String,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    pub argv: Vec<String>,
}
