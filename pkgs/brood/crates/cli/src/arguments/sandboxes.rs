//! The options that describe a sandbox.

use super::images::ImageOptions;
use super::values::{mebibytes, mount, pair, published};
use brood_api::{
    CreateSandbox, Env, Limits, Mount, Network, OnTimeout, PrivateNetwork, PublishedPort, Source,
};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

#[derive(Args)]
pub struct Creation {
    /// A template's name, or an image: a name in a registry, oci:DIR, oci-archive:FILE or docker-archive:FILE
    #[arg(value_name = "TEMPLATE|IMAGE")]
    pub template: String,
    #[command(flatten)]
    pub image: ImageOptions,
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
    /// 1 to 32 [default: the template's]
    #[arg(long, value_name = "N")]
    vcpus: Option<u8>,
    /// In MiB, or with M or G [default: the template's]
    #[arg(long, value_parser = mebibytes, value_name = "SIZE")]
    memory: Option<u32>,
    /// Mount a volume, which is created if it is missing
    #[arg(short, long = "volume", value_parser = mount, value_name = "NAME:/PATH[:ro|:rw]")]
    volumes: Vec<Mount>,
    /// What becomes of the sandbox when its timeout passes
    #[arg(long, default_value = "end", value_name = "ACTION", value_parser = PossibleValuesParser::new(["end", "pause"])
        .try_map(|name| serde_json::from_value::<OnTimeout>(name.into())))]
    on_timeout: OnTimeout,
    /// With `--on-timeout pause`, keep only its files at that pause
    #[arg(long, conflicts_with = "wake")]
    pause_disk_only: bool,
    /// While it is paused, let a command, a file request or a connection resume it
    #[arg(long)]
    wake: bool,
    /// Take a checkpoint before each command, cell and change to a file, for `brood undo`
    #[arg(long)]
    undoable: bool,
    #[command(flatten)]
    network: NetworkOptions,
    /// Lead a TCP port of the host to one of the sandbox's [default: a free one, on 0.0.0.0]
    #[arg(short, long, value_parser = published, value_name = "[[ADDRESS:]HOST_PORT:]PORT", help_heading = NETWORK)]
    publish: Vec<PublishedPort>,
    /// Reach your other sandboxes that give this name, and be reached by them
    #[arg(long, value_name = "NAME", help_heading = NETWORK)]
    private_network: Option<String>,
    /// A host name under which they find this one
    #[arg(long = "alias", requires = "private_network", value_name = "NAME", help_heading = NETWORK)]
    aliases: Vec<String>,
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
const NETWORK: &str = "Network";

impl Creation {
    pub fn request(self, env: Env, timeout_ms: Option<u64>) -> CreateSandbox {
        let Self { template, source, cpus, pids_limit, disk_rate, disk_iops, console_kib, .. } = self;
        CreateSandbox {
            template,
            env,
            source,
            timeout_ms,
            metadata: self.metadata.into_iter().collect(),
            limits: Limits {
                cpus,
                processes: pids_limit,
                disk_mib_per_second: disk_rate,
                disk_iops,
                console_kib,
            },
            vcpus: self.vcpus,
            memory_mib: self.memory,
            network: self.network.policy(),
            private_network: self.private_network.map(|name| PrivateNetwork { name, aliases: self.aliases }),
            ports: self.publish,
            volumes: self.volumes,
            on_timeout: self.on_timeout,
            pause_disk_only: self.pause_disk_only,
            wake: self.wake,
            undoable: self.undoable,
        }
    }
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct NetworkOptions {
    /// Reach nothing
    #[arg(long, conflicts_with = "allow", help_heading = NETWORK)]
    no_network: bool,
    /// Reach only these addresses, ranges and names, such as 203.0.113.0/24,*.example.com
    #[arg(long, value_delimiter = ',', value_name = "LIST", help_heading = NETWORK)]
    allow: Vec<String>,
    /// Never reach these, whatever is allowed
    #[arg(long, value_delimiter = ',', value_name = "LIST", help_heading = NETWORK)]
    deny: Vec<String>,
    /// Limit each direction to this many Mbit/s
    #[arg(long, value_name = "MBIT", help_heading = NETWORK)]
    bandwidth: Option<u32>,
    /// Limit the connections that are open at once [default: 4096]
    #[arg(long, value_name = "N", help_heading = NETWORK)]
    connections: Option<u32>,
}

impl NetworkOptions {
    /// `None` if no option was given.
    pub fn policy(self) -> Option<Network> {
        let trimmed = |list: &[String]| list.iter().map(|entry| entry.trim().to_owned()).collect();
        (self != Self::default()).then(|| Network {
            enabled: !self.no_network,
            allow: trimmed(&self.allow),
            deny: trimmed(&self.deny),
            mbit_per_second: self.bandwidth,
            connections: self.connections,
        })
    }
}
