//! Measures the host that it runs on, as root. `docs/performance.md` has the method.

mod bench;
mod brood;
mod bulk;
mod chart;
mod clients;
mod density;
mod host;
mod http;
mod latency;
mod lifecycle;
mod load;
mod options;
mod peer;
mod plan;
mod policy;
mod report;
mod templates;

use anyhow::Result;
use bench::Bench;
use clap::Parser;
use options::Options;
use report::Report;
use std::process::ExitCode;

const MISSED_A_TARGET: u8 = 1;
const FAILED: u8 = 2;

fn main() -> ExitCode {
    run(Options::parse()).unwrap_or_else(|error| {
        eprintln!("brood-bench: {error:#}");
        ExitCode::from(FAILED)
    })
}

fn run(options: Options) -> Result<ExitCode> {
    let measurements = plan::select(&options.only)?;
    host::prepare()?;
    let bench = Bench::new(options)?;
    let mut report = Report::begin(bench.options.firecracker.is_some())?;
    let mut failed = Vec::<&str>::new();
    for measurement in measurements {
        // A whole run is long, so one failure does not end it.
        match (measurement.take)(&bench) {
            Ok(rows) => rows.into_iter().for_each(|row| report.add(row)),
            Err(error) => {
                eprintln!("brood-bench: cannot measure {}: {error:#}", measurement.keys.join(", "));
                failed.extend(measurement.keys);
            }
        }
        write_files(&bench.options, &report)?;
    }
    let all_are_met = report.conclude();
    anyhow::ensure!(failed.is_empty(), "these could not be measured: {}", failed.join(", "));
    Ok(if all_are_met { ExitCode::SUCCESS } else { ExitCode::from(MISSED_A_TARGET) })
}

fn write_files(options: &Options, report: &Report) -> Result<()> {
    if let Some(path) = &options.json {
        std::fs::write(path, format!("{:#}\n", report.json()))?;
    }
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::draw(&report.rows))?;
    }
    Ok(())
}
