//! The command line. The comments here are its help.

use anyhow::{Result, ensure};
use brood_proto::api::{Command, CreateSandbox, DEFAULT_SOCKET, Env, Limits, SetPool, Source};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Parser, Subcommand};
use std::path::PathBuf;
use std::time::Duration;

/// Run untrusted code in fresh microVMs
#[derive(Parser)]
#[command(name = "brood", version)]
pub struct Arguments {
    /// The daemon's socket
    #[arg(long, global = true, env = "BROOD_SOCKET", default_value = DEFAULT_SOCKET, value_name = "PATH")]
    pub socket: PathBuf,
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Run a command in a fresh sandbox, which ends with it
    Run {
        #[command(flatten)]
        creation: Creation,
        #[command(flatten)]
        options: CommandOptions,
        /// Run this in place of the image's ENTRYPOINT; '' for none
        #[arg(long, value_name = "PROGRAM")]
        entrypoint: Option<String>,
        /// Leave the sandbox running, and print its id on standard error
        #[arg(long)]
        keep: bool,
        /// End the sandbox after this long, whatever its command is doing
        #[arg(long, value_parser = milliseconds, value_name = "TIME")]
        sandbox_timeout: Option<u64>,
        /// End the sandbox afterwards, as happens by default
        #[arg(long, conflicts_with = "keep")]
        rm: bool,
        /// By default, the image's CMD
        #[arg(trailing_var_arg = true, value_name = "COMMAND")]
        argv: Vec<String>,
    },
    /// Create a sandbox and print its id
    Create {
        #[command(flatten)]
        creation: Creation,
        #[command(flatten)]
        env: EnvOptions,
        /// End the sandbox after this long, such as 30 or 10m, unless it is extended
        #[arg(long, value_parser = milliseconds, value_name = "TIME")]
        timeout: Option<u64>,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Run a command in a sandbox
    Exec {
        #[command(flatten)]
        options: CommandOptions,
        id: String,
        #[arg(trailing_var_arg = true, required = true, value_name = "COMMAND")]
        argv: Vec<String>,
    },
    /// Make a sandbox end this long from now
    Extend {
        id: String,
        #[arg(value_parser = milliseconds)]
        time: u64,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Show what a sandbox uses of the host's CPU, memory and disk
    Stats {
        id: String,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Print what happens on the host, until interrupted
    Events {
        /// Print one JSON object to a line
        #[arg(long)]
        json: bool,
    },
    /// List running sandboxes
    Ls {
        /// Also the latest of those that have ended
        #[arg(short, long)]
        all: bool,
        /// Only those with this metadata
        #[arg(short, long, value_name = "NAME[=VALUE]")]
        metadata: Option<String>,
        #[arg(long, help = JSON)]
        json: bool,
        /// Print only their ids
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Describe a sandbox: its rung, how long each phase of its creation took, and why it ended
    Inspect {
        id: String,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Print the end of a sandbox's serial console
    Logs { id: String },
    /// Kill and delete sandboxes
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// Ignore sandboxes that do not exist
        #[arg(short, long)]
        force: bool,
    },
    /// Manage templates
    #[command(subcommand)]
    Template(TemplateAction),
    /// Manage warm pools
    #[command(subcommand)]
    Pool(PoolAction),
    /// Check this host, boot a guest on it, and name each fix; exit 1 if a check fails
    Doctor {
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Work with the daemon's configuration file
    #[command(subcommand)]
    Config(ConfigAction),
}

#[derive(Subcommand)]
pub enum ConfigAction {
    /// Validate a file and name the line of a mistake; it needs no daemon, and opens no other file
    Check {
        #[arg(default_value = brood_config::DEFAULT_PATH)]
        file: PathBuf,
    },
}

const JSON: &str = "Print JSON";

#[derive(Subcommand)]
pub enum TemplateAction {
    /// Build a template and its snapshot; an identical build does nothing
    Build {
        name: String,
        /// oci:DIR, oci-archive:FILE or docker-archive:FILE, with :TAG to pick one of several images
        #[arg(long, value_name = "REF")]
        image: String,
        /// 1 to 32 [default: 1]
        #[arg(long, value_name = "N")]
        vcpus: Option<u8>,
        /// In MiB, or with M or G [default: 256M]
        #[arg(long, value_parser = mebibytes, value_name = "SIZE")]
        memory: Option<u32>,
        /// The writable disk, in MiB, or with M or G [default: 1G]
        #[arg(long, value_parser = mebibytes, value_name = "SIZE")]
        disk: Option<u32>,
        #[command(flatten)]
        env: EnvOptions,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// List templates
    Ls {
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Remove templates and their pools; their sandboxes run on
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum PoolAction {
    /// Set how many VMs of a template wait ready; what is left out stays as it is
    Set {
        name: String,
        #[command(flatten)]
        sizes: PoolOptions,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// List pools, with the members that are ready and why any are missing
    Ls {
        #[arg(long, help = JSON)]
        json: bool,
    },
}

#[derive(Args)]
#[group(required = true)]
pub struct PoolOptions {
    /// The fewest that wait running
    #[arg(long, value_name = "N")]
    hot: Option<u32>,
    /// The fewest that wait in memory, with their vCPUs stopped
    #[arg(long, value_name = "N")]
    parked: Option<u32>,
    /// How far the hot tier grows when creates miss it; 0 for not at all
    #[arg(long, value_name = "N")]
    max_hot: Option<u32>,
    /// The same for the parked tier
    #[arg(long, value_name = "N")]
    max_parked: Option<u32>,
    /// Replace members before they are this old; 0 for never [default: 1h]
    #[arg(long, value_parser = milliseconds, value_name = "TIME")]
    max_age: Option<u64>,
    /// Stay empty until a create, and drain this long after the last; 0 for never
    #[arg(long, value_parser = milliseconds, value_name = "TIME")]
    idle_timeout: Option<u64>,
}

impl From<PoolOptions> for SetPool {
    fn from(PoolOptions { hot, parked, max_hot, max_parked, max_age, idle_timeout }: PoolOptions) -> Self {
        Self { hot, parked, max_hot, max_parked, max_age_ms: max_age, idle_timeout_ms: idle_timeout }
    }
}

#[derive(Args)]
pub struct Creation {
    /// A template's name, or an image: oci:DIR, oci-archive:FILE or docker-archive:FILE
    #[arg(value_name = "TEMPLATE|IMAGE")]
    pub template: String,
    /// Use exactly this rung, or fail [default: the highest that is ready]
    #[arg(long, value_name = "RUNG", value_parser = PossibleValuesParser::new(["hot", "parked", "restore", "cold"])
        .try_map(|name| serde_json::from_value::<Source>(name.into())))]
    pub source: Option<Source>,
    /// Attach a note to the sandbox
    #[arg(short, long, value_parser = pair, value_name = "NAME=VALUE")]
    metadata: Vec<(String, String)>,
    /// The same command line with the same key makes no second sandbox
    #[arg(long, value_name = "KEY")]
    pub idempotency_key: Option<String>,
    /// Limit its use of the host's CPUs, such as 0.5
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    cpus: Option<f64>,
    /// Limit its processes and threads
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    pids_limit: Option<u32>,
    /// Limit its disk traffic each second, in MiB, or with M or G
    #[arg(long, value_parser = mebibytes, value_name = "SIZE", help_heading = LIMITS)]
    disk_rate: Option<u32>,
    /// Limit its disk requests each second
    #[arg(long, value_name = "N", help_heading = LIMITS)]
    disk_iops: Option<u32>,
    /// Keep this much of the end of its console, 1 to 256 [default: 64]
    #[arg(long, value_name = "KIB", help_heading = LIMITS)]
    console_kib: Option<u32>,
}

const LIMITS: &str = "Limits";

impl Creation {
    pub fn request(self, env: Env, timeout_ms: Option<u64>) -> CreateSandbox {
        let Self { template, source, cpus, pids_limit, disk_rate, disk_iops, console_kib, .. } = self;
        let limits =
            Limits { cpus, processes: pids_limit, disk_mib_per_second: disk_rate, disk_iops, console_kib };
        CreateSandbox {
            template,
            env,
            source,
            timeout_ms,
            metadata: self.metadata.into_iter().collect(),
            limits,
        }
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("expected NAME=VALUE")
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
    #[command(flatten)]
    env: EnvOptions,
    /// The working directory [default: the image's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// NAME or UID, optionally with :GROUP or :GID [default: the image's]
    #[arg(short, long)]
    user: Option<String>,
    /// Kill the command and all that it started after this long, such as 30 or 500ms or 2m, and exit 124
    #[arg(long, value_parser = milliseconds, value_name = "TIME")]
    timeout: Option<u64>,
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

/// A bare number is seconds.
fn milliseconds(text: &str) -> Result<u64> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds)?,
        Err(_) => brood_config::parse_duration(text).map_err(anyhow::Error::msg)?,
    };
    Ok(time.as_nanos().div_ceil(1_000_000).try_into()?)
}

fn mebibytes(text: &str) -> Result<u32, String> {
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let factor = match unit.trim().to_ascii_lowercase().as_str() {
        "" | "m" | "mb" | "mi" | "mib" => Some(1),
        "g" | "gb" | "gi" | "gib" => Some(1024),
        _ => None,
    };
    let size = number.parse::<u32>().ok().zip(factor).and_then(|(number, factor)| number.checked_mul(factor));
    size.ok_or_else(|| "expected a whole number of MiB, or a size such as 512M or 2G".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_keeps_its_own_flags_with_or_without_a_separator() {
        for line in [
            "brood run -i base -- sh -e -c x",
            "brood run -i base sh -e -c x",
            "brood run base -i -- sh -e -c x",
        ] {
            let Action::Run { argv, options, .. } = Arguments::parse_from(line.split(' ')).action else {
                panic!()
            };
            assert_eq!((argv.join(" ").as_str(), options.interactive), ("sh -e -c x", true), "{line}");
        }
    }

    #[test]
    fn sizes_and_times_read_as_people_write_them() {
        assert_eq!(
            ["512", "512m", "2G", "2 GiB"].map(|text| mebibytes(text).unwrap()),
            [512, 512, 2048, 2048]
        );
        assert!(["", "1.5G", "-1", "9999999G", "1T"].iter().all(|text| mebibytes(text).is_err()));
        assert_eq!(
            ["2", "0.5", "500ms", "1m"].map(|text| milliseconds(text).unwrap()),
            [2000, 500, 500, 60_000]
        );
        assert!(["-1", "inf", "soon"].iter().all(|text| milliseconds(text).is_err()));
    }
}
