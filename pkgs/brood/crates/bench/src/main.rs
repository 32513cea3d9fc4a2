//! Measures the host that it runs on, as root. `docs/performance.md` has the method.

mod bench;
mod brood;
mod bulk;
mod chart;
mod density;
mod extras;
mod host;
mod http;
mod latency;
mod peer;
mod report;

use anyhow::Result;
use bench::Bench;
use brood::Brood;
use clap::{Parser, ValueEnum};
use peer::Peer;
use report::Report;
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(Parser)]
#[command(name = "brood-bench", about)]
struct Options {
    /// Firecracker's binary. Without it, only brood is measured
    #[arg(long)]
    firecracker: Option<PathBuf>,
    /// Write the figures here
    #[arg(long)]
    json: Option<PathBuf>,
    /// Draw the times here, as SVG
    #[arg(long)]
    chart: Option<PathBuf>,
    /// It needs sh, python3 and perl, and no start command. Its pool is resized, and then put back
    #[arg(long, default_value = "base")]
    template: String,
    /// For each time. Bursts, pauses and forks take a sixth as many
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
    /// The API on plain TCP, for the E2B SDK, which `python3` has to find
    #[arg(long, default_value = "http://127.0.0.1:7070")]
    url: String,
    /// Only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Warm,
    Cold,
    Bursts,
    Memory,
    Idle,
    Disk,
    Net,
    Clients,
    Lifecycle,
    Growth,
}

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("brood-bench: {error:#}");
        ExitCode::from(2)
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    host::prepare()?;
    let brood = Brood::new(&options.template)?;
    let peer = options.firecracker.as_ref().map(|binary| Peer::new(binary, &brood)).transpose()?;
    let bench = Bench { brood, peer, samples: options.samples.into() };
    let mut report = Report::begin();
    for part in
        Part::value_variants().iter().filter(|it| options.only.is_empty() || options.only.contains(it))
    {
        let rows = match part {
            Part::Warm => latency::warm(&bench),
            Part::Cold => latency::cold(&bench),
            Part::Bursts => latency::bursts(&bench),
            Part::Memory => density::memory(&bench),
            Part::Idle => density::idle(&bench),
            Part::Disk => bulk::disk(&bench),
            Part::Net => bulk::net(&bench),
            Part::Clients => extras::clients(&bench, &options.url),
            Part::Lifecycle => extras::lifecycle(&bench),
            Part::Growth => density::growth(&bench),
        };
        rows?.into_iter().for_each(|row| report.add(row));
        // A later part that fails loses none of this.
        if let Some(path) = &options.json {
            std::fs::write(path, report.json() + "\n")?;
        }
        if let Some(path) = &options.chart {
            std::fs::write(path, chart::draw(&report.rows))?;
        }
    }
    Ok(if report.conclude() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
