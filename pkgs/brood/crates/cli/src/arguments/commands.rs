//! The options that describe a command.

use super::sandboxes::Creation;
use super::values::milliseconds;
use anyhow::{Result, ensure};
use brood_api::{Command, Env};
use clap::Args;

#[derive(Args)]
pub struct RunOptions {
    #[command(flatten)]
    pub creation: Creation,
    #[command(flatten)]
    pub options: CommandOptions,
    /// Run this in place of the image's ENTRYPOINT; '' for none
    #[arg(long, value_name = "PROGRAM")]
    pub entrypoint: Option<String>,
    /// Leave the sandbox running, and print its id on standard error
    #[arg(long)]
    pub keep: bool,
    /// End the sandbox after this long, whatever its command is doing
    #[arg(long, value_parser = milliseconds, value_name = "TIME")]
    pub sandbox_timeout: Option<u64>,
    /// End the sandbox afterwards, as happens by default
    #[arg(long, conflicts_with_all = ["keep", "detach"])]
    rm: bool,
    /// By default, the image's CMD
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub argv: Vec<String>,
}

#[derive(Args)]
pub struct EnvOptions {
    /// Set a variable; NAME alone passes on this shell's
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
}

impl EnvOptions {
    pub fn resolve(&self) -> Result<Env> {
        let mut env = Env::new();
        for entry in &self.env {
            let (name, value) =
                entry.split_once('=').map_or((&**entry, None), |(name, value)| (name, Some(value)));
            ensure!(!name.is_empty(), "the variable {entry:?} has no name");
            match value.map_or_else(|| std::env::var(name), |value| Ok(value.into())) {
                Err(std::env::VarError::NotPresent) => {}
                value => _ = env.insert(name.into(), value?),
            }
        }
        Ok(env)
    }
}

#[derive(Args)]
pub struct CommandOptions {
    /// Pass standard input to the command
    #[arg(short, long)]
    pub interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    pub tty: bool,
    /// Leave the command running in the background; run prints the sandbox's id, exec the command's number
    #[arg(short, long)]
    pub detach: bool,
    #[command(flatten)]
    pub env: EnvOptions,
    /// The working directory [default: the image's]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
    /// NAME or UID, optionally with :GROUP or :GID [default: the image's]
    #[arg(short, long)]
    pub user: Option<String>,
    /// Kill the command and all that it started after this long, such as 30 or 500ms or 2m, and exit 124
    #[arg(long, value_parser = milliseconds, value_name = "TIME")]
    pub timeout: Option<u64>,
}

impl CommandOptions {
    pub fn command(&self, argv: Vec<String>) -> Result<Command> {
        Ok(Command {
            argv,
            env: self.env.resolve()?,
            user: self.user.clone(),
            workdir: self.workdir.clone(),
            timeout_ms: self.timeout,
            stdin: self.interactive,
            ..Command::default()
        })
    }
}
