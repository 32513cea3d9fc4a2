//! The subcommands for what outlives sandboxes.

use super::commands::EnvOptions;
use super::help::JSON;
use super::images::{DockerfileOptions, ImageOptions, StartupOptions};
use super::sandboxes::NetworkOptions;
use super::values::{mebibytes, milliseconds};
use brood_api::{Quotas, SetPool};
use clap::{Args, Subcommand};

#[derive(Subcommand)]
pub enum TemplateAction {
    /// Build a template and its snapshot, from an image or a Dockerfile; an identical build does nothing
    #[command(override_usage = "brood template build [OPTIONS] <NAME> <DIR|--image <REF>>")]
    Build {
        name: String,
        /// A name in a registry, such as python:3.12; or oci:DIR, oci-archive:FILE or docker-archive:FILE,
        /// with :TAG to pick one of several images
        #[arg(long, value_name = "REF")]
        image: Option<String>,
        #[command(flatten)]
        options: ImageOptions,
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
        #[command(flatten)]
        dockerfile: Box<DockerfileOptions>,
        #[command(flatten)]
        startup: Box<StartupOptions>,
        #[command(flatten)]
        network: NetworkOptions,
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

#[derive(Subcommand)]
pub enum VolumeAction {
    /// Create an empty volume and print its name
    Create {
        name: String,
        /// In MiB, or with M or G; only what is written takes room [default: 10G]
        #[arg(long, value_parser = mebibytes)]
        size: Option<u32>,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// List volumes, and the sandboxes that have them
    Ls {
        #[arg(long, help = JSON)]
        json: bool,
        /// Print only their names
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Delete volumes that no sandbox has
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Ignore volumes that do not exist
        #[arg(short, long)]
        force: bool,
    },
}

#[derive(Subcommand)]
pub enum UnclaimedAction {
    /// List them
    Ls {
        #[arg(long, help = JSON)]
        json: bool,
        /// Print only their names
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Take sandboxes and templates back in
    Recover {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
    /// Delete their files
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Subcommand)]
pub enum KeyAction {
    /// Create an API key and print it, for the only time
    Create {
        name: String,
        /// Let it do all that a client of the unix socket may, with no quotas
        #[arg(long, conflicts_with = "QuotaOptions")]
        admin: bool,
        #[command(flatten)]
        quotas: QuotaOptions,
        /// Give it the sandboxes, templates and volumes that an earlier key of this name has left
        #[arg(long)]
        take_over: bool,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Give a key a new secret and print it; the old one stops working, and the key keeps all that it has
    Rotate {
        name: String,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Print a new key, and the hash that declares it in hosts' configurations; it needs no daemon
    Generate {
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// List keys and their quotas
    Ls {
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Revoke keys
    #[command(visible_alias = "rm")]
    Revoke {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
pub struct QuotaOptions {
    /// Sandboxes that run at once
    #[arg(long, default_value_t = Quotas::default().sandboxes, value_name = "N")]
    max_sandboxes: u32,
    /// Their vCPUs together
    #[arg(long, default_value_t = Quotas::default().vcpus, value_name = "N")]
    max_vcpus: u32,
    /// Their memory together, in MiB, or with M or G
    #[arg(long, default_value_t = Quotas::default().memory_mib, value_parser = mebibytes, value_name = "SIZE")]
    max_memory: u32,
    /// Its volumes, sandboxes, templates and uploads together, in MiB, or with M or G
    #[arg(long, default_value_t = Quotas::default().storage_mib, value_parser = mebibytes, value_name = "SIZE")]
    max_storage: u32,
    /// Templates
    #[arg(long, default_value_t = Quotas::default().templates, value_name = "N")]
    max_templates: u32,
}

impl From<QuotaOptions> for Quotas {
    fn from(options: QuotaOptions) -> Self {
        Self {
            sandboxes: options.max_sandboxes,
            vcpus: options.max_vcpus,
            memory_mib: options.max_memory,
            storage_mib: options.max_storage,
            templates: options.max_templates,
        }
    }
}
