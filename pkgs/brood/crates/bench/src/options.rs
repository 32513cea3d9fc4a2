//! The command line.

use clap::Parser;
use std::path::PathBuf;

/// Measures a brood host, beside Firecracker
#[derive(Parser)]
#[command(name = "brood-bench")]
pub struct Options {
    /// Firecracker's binary. Without it, only brood is measured
    #[arg(long)]
    pub firecracker: Option<PathBuf>,
    /// Write the figures here
    #[arg(long)]
    pub json: Option<PathBuf>,
    /// Draw the times here, as SVG
    #[arg(long)]
    pub chart: Option<PathBuf>,
    /// It needs sh, python3 and perl, and no start command. Its pool is resized, and then put back
    #[arg(long, default_value = "base")]
    pub template: String,
    /// For each time. A p99 needs 100. Bursts, and the peer's side of run_code, take a twentieth as many
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..))]
    pub samples: u16,
    /// The API on plain TCP, for the E2B SDK, which `python3` has to find
    #[arg(long, default_value = "http://127.0.0.1:7070")]
    pub url: String,
    /// What the benchmark of network policies printed, for the row `policy`
    #[arg(long)]
    pub policy: Option<PathBuf>,
    /// Only these rows or parts, such as hot,fork or warm. An unknown name lists them all
    #[arg(long, value_delimiter = ',')]
    pub only: Vec<String>,
}
