//! The options that say how an image or a Dockerfile becomes a template.

use super::values::{mebibytes, milliseconds};
use anyhow::{Context, Result};
use brood_api::{Dockerfile, Network, Pull, Startup};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use std::env::VarError;
use std::path::PathBuf;

#[derive(Args, Clone)]
pub struct ImageOptions {
    /// When to ask the registry what an image's name stands for
    #[arg(long, default_value = "missing", value_name = "WHEN", value_parser = PossibleValuesParser::new(["missing", "always", "never"])
        .try_map(|name| serde_json::from_value::<Pull>(name.into())))]
    pub pull: Pull,
    /// Boot the image with another of the host's kernels, such as full
    #[arg(long, value_name = "NAME")]
    pub kernel: Option<String>,
}

#[derive(Args)]
#[group(conflicts_with = "image")]
pub struct DockerfileOptions {
    /// Build from a Dockerfile, whose COPY and ADD see this folder
    #[arg(value_name = "DIR", required_unless_present = "image")]
    context: Option<PathBuf>,
    /// The Dockerfile, or - for standard input [default: DIR/Dockerfile]
    #[arg(short, long, value_name = "FILE", help_heading = DOCKERFILE)]
    file: Option<PathBuf>,
    /// Give an ARG its value; NAME alone passes on this shell's
    #[arg(long, value_parser = build_arg, value_name = "NAME[=VALUE]", help_heading = DOCKERFILE)]
    build_arg: Vec<(String, Option<String>)>,
    /// Build this stage [default: the last]
    #[arg(long, value_name = "STAGE", help_heading = DOCKERFILE)]
    target: Option<String>,
    /// Run every step again
    #[arg(long, help_heading = DOCKERFILE)]
    no_cache: bool,
    /// Of the VM that a step runs in [default: 1]
    #[arg(long, value_name = "N", help_heading = DOCKERFILE)]
    build_vcpus: Option<u8>,
    /// Of that VM, in MiB, or with M or G [default: 1G]
    #[arg(long, value_parser = mebibytes, value_name = "SIZE", help_heading = DOCKERFILE)]
    build_memory: Option<u32>,
    /// How much the steps of a stage may write, in MiB, or with M or G [default: 8G]
    #[arg(long, value_parser = mebibytes, value_name = "SIZE", help_heading = DOCKERFILE)]
    build_disk: Option<u32>,
    /// Let RUN reach nothing
    #[arg(long, conflicts_with = "build_allow", help_heading = DOCKERFILE)]
    build_no_network: bool,
    /// Let RUN reach only these addresses, ranges and names
    #[arg(long, value_delimiter = ',', value_name = "LIST", help_heading = DOCKERFILE)]
    build_allow: Vec<String>,
}

const DOCKERFILE: &str = "Dockerfile";

impl DockerfileOptions {
    /// The options, the file and the context. `None` if the build is of an image.
    pub fn request(self) -> Option<(Dockerfile, PathBuf, PathBuf)> {
        let context = self.context?;
        let allow = self.build_allow.iter().map(|entry| entry.trim().to_owned()).collect();
        let options = Dockerfile {
            args: self.build_arg.into_iter().filter_map(|(name, value)| Some((name, value?))).collect(),
            target: self.target,
            no_cache: self.no_cache,
            vcpus: self.build_vcpus,
            memory_mib: self.build_memory,
            disk_mib: self.build_disk,
            network: Network { enabled: !self.build_no_network, allow, ..Network::default() },
            ..Dockerfile::default()
        };
        Some((options, self.file.unwrap_or_else(|| context.join("Dockerfile")), context))
    }
}

/// A name that this shell does not set has no value, and so keeps the Dockerfile's default.
fn build_arg(text: &str) -> Result<(String, Option<String>)> {
    let (name, value) = match text.split_once('=') {
        Some((name, value)) => (name, Ok(value.into())),
        None => (text, std::env::var(text)),
    };
    let name = Some(name).filter(|name| !name.is_empty()).context("it has no name")?;
    Ok((name.into(), if value == Err(VarError::NotPresent) { None } else { Some(value?) }))
}

#[derive(Args)]
pub struct StartupOptions {
    /// Start this before the snapshot, to run on in every sandbox: a shell line, or a JSON array of strings
    #[arg(long, value_name = "CMD", help_heading = STARTUP)]
    start: Option<String>,
    /// Take the snapshot once this exits with 0 [default: once --start has]
    #[arg(long, value_name = "CMD", help_heading = STARTUP)]
    ready: Option<String>,
    /// How long that may take, up to 1h [default: 2m]
    #[arg(long, value_parser = milliseconds, value_name = "TIME", help_heading = STARTUP)]
    ready_timeout: Option<u64>,
    /// Have the files and memory of this command ready in each sandbox, leaving no trace of it; up to 8 times
    #[arg(long, value_name = "CMD", help_heading = STARTUP)]
    rehearse: Vec<String>,
}

const STARTUP: &str = "Start-up";

impl StartupOptions {
    pub fn rehearsals(&self) -> Vec<Vec<String>> {
        self.rehearse.iter().cloned().map(argv).collect()
    }

    /// `None` if there is no start-up.
    pub fn request(self) -> Option<Startup> {
        let [command, ready] = [self.start, self.ready].map(|line| line.map(argv).unwrap_or_default());
        Some(Startup { command, ready, timeout_ms: self.ready_timeout })
            .filter(|it| *it != Startup::default())
    }
}

/// As a Dockerfile reads `CMD`.
fn argv(line: String) -> Vec<String> {
    serde_json::from_str(&line).unwrap_or_else(|_| vec!["/bin/sh".into(), "-c".into(), line])
}

#[test]
fn only_a_json_array_of_strings_goes_without_a_shell() {
    assert_eq!(argv(r#" ["a", "b c"]"#.into()), ["a", "b c"]);
    for line in ["a b", "[ -e /a ]", "[1]", "true"] {
        assert_eq!(argv(line.into()), ["/bin/sh", "-c", line]);
    }
}
