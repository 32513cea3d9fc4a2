//! The command line. The comments here are its help.

mod checkpoints;
mod code;
mod commands;
pub mod compose;
mod files;
mod help;
mod images;
pub mod mcp;
mod resources;
mod sandboxes;
pub mod values;

pub use {
    checkpoints::*, code::*, commands::*, files::*, images::*, resources::*, sandboxes::*, values::Forward,
};

use brood_api::DEFAULT_SOCKET;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::parser::ValueSource;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use help::{JSON, NUMBER};
use std::ffi::OsString;
use std::path::PathBuf;
use values::milliseconds;

/// Run untrusted code in fresh microVMs
#[derive(Parser)]
#[command(name = "brood", version)]
pub struct Arguments {
    #[command(flatten)]
    pub connection: ConnectionOptions,
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionOptions {
    /// The daemon's socket
    #[arg(long, global = true, env = "BROOD_SOCKET", default_value = DEFAULT_SOCKET, value_name = "PATH")]
    pub socket: PathBuf,
    /// A remote daemon, at an http:// or https:// address; its API key is taken from BROOD_API_KEY
    #[arg(long, global = true, env = "BROOD_HOST", hide_env_values = true, value_name = "URL")]
    pub host: Option<String>,
    /// Behind a gateway, the host to use for all that a sandbox's id does not place
    #[arg(long, global = true, env = "BROOD_ON", value_name = "NAME")]
    pub on: Option<String>,
    /// Read the remote daemon's API key from this file
    #[arg(long, global = true, value_name = "FILE")]
    pub api_key_file: Option<PathBuf>,
    /// Trust these PEM certificates, in place of the system's
    // Not a `PathBuf`, for which an empty variable would fail every command.
    #[arg(long, global = true, env = "BROOD_CA_FILE", value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    pub ca_file: Option<OsString>,
}

impl Arguments {
    /// Leaves `host` set only if it is to be used.
    pub fn read(words: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> Result<Self, clap::Error> {
        let mut command = Self::command();
        let matches = command.try_get_matches_from_mut(words)?;
        let mut arguments = Self::from_arg_matches(&matches)?;
        let [socket, host] =
            ["socket", "host"].map(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
        if socket && host {
            return Err(command.error(ErrorKind::ArgumentConflict, "give --socket or --host, not both"));
        }
        arguments.connection.host.take_if(|url| socket || (url.is_empty() && !host));
        arguments.connection.on.take_if(|name| name.is_empty());
        arguments.connection.ca_file.take_if(|path| path.is_empty());
        Ok(arguments)
    }
}

#[derive(Subcommand)]
pub enum Action {
    /// Run a command in a fresh sandbox, which ends with it
    Run(RunOptions),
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
    /// Run a cell of Python, JavaScript or bash in the code interpreter
    ///
    /// It prints the cell's output and the value of its last expression, and exits 1 if the cell raised an error.
    Code(CodeOptions),
    /// List a sandbox's commands
    Ps {
        id: String,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Replay and follow a background command's output, and exit with its status
    ///
    /// Ctrl-C detaches and leaves it running. With -i and a terminal, Ctrl-P Ctrl-Q does.
    Attach {
        /// Pass standard input to the command, whose own ends with it
        #[arg(short, long)]
        interactive: bool,
        id: String,
        #[arg(value_name = "N", help = NUMBER)]
        command: u64,
    },
    /// Send a signal to a command
    Kill {
        /// A name or a number; KILL also takes all that the command started
        #[arg(short, long, default_value = "KILL", value_parser = values::signal)]
        signal: i32,
        id: String,
        #[arg(value_name = "N", help = NUMBER)]
        command: u64,
    },
    /// Copy a file or folder into or out of a sandbox
    Cp(CopyOptions),
    /// Work with a sandbox's files
    File(FileOptions),
    /// Pass local connections to a sandbox's ports, until interrupted
    PortForward {
        id: String,
        /// By default ADDRESS is 127.0.0.1 and LOCAL is PORT; a LOCAL of 0 picks a free port
        #[arg(required = true, value_parser = values::forward, value_name = "[[ADDRESS:]LOCAL:]PORT")]
        ports: Vec<Forward>,
    },
    /// Print a URL that reaches an HTTP server in a sandbox
    Preview {
        id: String,
        #[arg(value_parser = clap::value_parser!(u16).range(1..))]
        port: u16,
        /// How long it works [default: 1h]
        #[arg(long, value_parser = milliseconds, value_name = "TIME")]
        ttl: Option<u64>,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Show a sandbox's network policy, or replace the whole of it
    Network {
        id: String,
        #[command(flatten)]
        options: NetworkOptions,
        /// Reach the internet and nothing else, whatever the template says
        #[arg(long, conflicts_with = "NetworkOptions")]
        reset: bool,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Save sandboxes to disk, with their processes, and free their memory
    Pause {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// Keep only the files: processes are lost, and a resume boots
        #[arg(long)]
        disk_only: bool,
    },
    /// Let paused sandboxes run on
    Resume {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// Boot from the disk: files stay, and processes are lost
        #[arg(long)]
        boot: bool,
        /// The new timeout, from now [default: the last that it was given]
        #[arg(long, value_parser = milliseconds, value_name = "TIME")]
        timeout: Option<u64>,
    },
    /// Copy a running sandbox, with its processes, and print the new ids
    Fork {
        id: String,
        /// How many, 1 to 64 [default: 1]
        #[arg(short = 'n', long, value_name = "N")]
        count: Option<u32>,
        /// Each one's timeout, from now [default: the last that the parent was given]
        #[arg(long, value_parser = milliseconds, value_name = "TIME")]
        timeout: Option<u64>,
        /// Attach a note to each, over the parent's
        #[arg(short, long, value_parser = values::pair, value_name = "NAME=VALUE")]
        metadata: Vec<(String, String)>,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Save a sandbox as a template, and print its name
    Save {
        id: String,
        name: String,
        /// Save only the files, so that the template's sandboxes boot
        #[arg(long)]
        disk_only: bool,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Take a checkpoint of a sandbox's memory, processes and disk, and print its id
    Checkpoint {
        id: String,
        /// A name that can stand for the checkpoint's id
        #[arg(long)]
        name: Option<String>,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// List or remove a sandbox's checkpoints
    #[command(subcommand)]
    Checkpoints(CheckpointsAction),
    /// Put a sandbox back as it was at a checkpoint, and print that checkpoint's id
    Rollback {
        id: String,
        /// Its id or its name [default: the newest from `brood checkpoint`]
        checkpoint: Option<String>,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Revert the last command, cell or change to a file in an undoable sandbox, and print which it was
    Undo {
        id: String,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Write a paused sandbox to a file, for another host to import; the sandbox stays
    Export {
        id: String,
        /// Or - for standard output
        file: PathBuf,
    },
    /// Make a paused sandbox from an export, and print its new id
    Import {
        /// Or - for standard input
        file: PathBuf,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Make a sandbox end this long from now
    Extend {
        id: String,
        #[arg(value_parser = milliseconds)]
        time: u64,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Show what a sandbox uses of the host's CPU, memory, disk and network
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
    /// List running and paused sandboxes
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
    /// Print the end of a sandbox's serial console, or of a background command's output
    Logs {
        id: String,
        #[arg(value_name = "N", help = NUMBER)]
        command: Option<u64>,
    },
    /// Kill and delete sandboxes
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// Ignore sandboxes that do not exist
        #[arg(short, long)]
        force: bool,
    },
    /// Run the services of a Compose file, each in a sandbox
    Compose(compose::Options),
    /// Serve sandboxes as tools to an MCP client, on standard input and output
    Mcp(mcp::Options),
    /// Manage templates
    #[command(subcommand)]
    Template(TemplateAction),
    /// Manage warm pools
    #[command(subcommand)]
    Pool(PoolAction),
    /// Manage volumes, which outlive sandboxes
    #[command(subcommand)]
    Volume(VolumeAction),
    /// Manage API keys
    #[command(subcommand)]
    Key(KeyAction),
    /// Write the host's keys, templates, paused sandboxes and volumes to a file, while it serves
    Backup {
        /// Or - for standard output
        file: PathBuf,
    },
    /// Add all that a backup has to the host; it replaces nothing
    Restore {
        /// Or - for standard input
        file: PathBuf,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Manage stored things that the host's database does not know
    #[command(subcommand)]
    Unclaimed(UnclaimedAction),
    /// Show what takes room on the host's disk, and what holds it
    Df {
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Remove from the host's disk what nothing holds
    Gc {
        /// Also the templates that `run` and `create` made from images, unless they have a pool or a sandbox
        #[arg(long)]
        unnamed: bool,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Show whether the host takes work, and how much room it has
    Host {
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Refuse new work, wait for sandboxes to end, then pause the rest and print their ids; exit 1 if any run on
    ///
    /// It lasts until --cancel or a reboot, either of which resumes those sandboxes.
    Drain {
        /// How long to wait before pausing [default: the host's drain_timeout]
        #[arg(long, value_parser = milliseconds, value_name = "TIME")]
        timeout: Option<u64>,
        /// Take work again
        #[arg(long, conflicts_with = "timeout")]
        cancel: bool,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Check this host, boot a guest on it, and name each fix; exit 1 if a check fails
    Doctor {
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Work with the daemon's configuration file
    #[command(subcommand)]
    Config(ConfigAction),
    /// Print a script that completes brood's command lines
    Completions {
        #[arg(value_parser = PossibleValuesParser::new(["bash", "zsh", "fish"]).try_map(|name| name.parse::<Shell>()))]
        shell: Shell,
    },
    /// Write the manual pages into a folder, or print brood.1
    Man { dir: Option<PathBuf> },
}

#[derive(Subcommand)]
pub enum ConfigAction {
    /// Validate a file and name the line of a mistake; it needs no daemon, and opens no other file
    Check {
        #[arg(default_value = brood_config::DEFAULT_PATH)]
        file: PathBuf,
    },
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_api::Network;

    fn action(line: &str) -> Result<Action, clap::Error> {
        Ok(Arguments::read(line.split(' '))?.action)
    }

    #[test]
    fn the_command_keeps_its_own_flags_with_or_without_a_separator() {
        for line in [
            "brood run -i base -- sh -e -t --host x",
            "brood run -i base sh -e -t --host x",
            "brood run base -i -- sh -e -t --host x",
        ] {
            let Ok(Action::Run(RunOptions { argv, options, .. })) = action(line) else { panic!("{line}") };
            assert_eq!((argv.join(" ").as_str(), options.interactive), ("sh -e -t --host x", true), "{line}");
        }
    }

    #[test]
    fn a_create_has_a_policy_only_if_it_asks_for_one() {
        let policy = |line| {
            let Ok(Action::Create { creation, .. }) = action(line) else { panic!("{line}") };
            creation.request(Default::default(), None).network
        };
        assert_eq!(policy("brood create base"), None);
        assert_eq!(
            policy("brood create --no-network base"),
            Some(Network { enabled: false, ..Network::default() })
        );
        assert_eq!(policy("brood create --allow a,b --allow c base").unwrap().allow, ["a", "b", "c"]);
    }

    #[test]
    fn a_build_takes_an_image_or_a_folder() {
        let request = |words| match action(&format!("brood template build a {words}")) {
            Ok(Action::Template(TemplateAction::Build { dockerfile, .. })) => Some(dockerfile.request()),
            _ => None,
        };
        assert!(matches!(request("--image b"), Some(None)));
        assert!(["--json", "-f b", ". --build-arg =c"].into_iter().all(|words| request(words).is_none()));
        assert_eq!(request("b").flatten().unwrap().1, PathBuf::from("b/Dockerfile"));
        let (options, file, _) = request("-f - --build-arg A=b=c --build-arg NOT_SET .").flatten().unwrap();
        assert_eq!((options.args, file), ([("A".into(), "b=c".into())].into(), "-".into()));
    }

    #[test]
    fn options_that_contradict_each_other_are_refused() {
        Arguments::command().debug_assert();
        assert!(action("brood key create ci --admin").is_ok());
        for line in [
            "brood --socket /a ls --host http://b",
            "brood run -d --rm base",
            "brood create --no-network --allow a base",
            "brood network id --reset --deny a",
            "brood key create ci --admin --max-vcpus 1",
            "brood template build a --image b .",
            "brood template build a --image b --no-cache",
            "brood template build a --build-no-network --build-allow b .",
        ] {
            assert_eq!(
                action(line).err().map(|error| error.kind()),
                Some(ErrorKind::ArgumentConflict),
                "{line}"
            );
        }
    }
}
