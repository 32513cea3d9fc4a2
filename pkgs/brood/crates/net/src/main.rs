//! The host's side of guests' networks: taps, the filter, NAT and DNS.
//!
//! Packets never pass through this program, so guests keep their traffic while it is away.
//!
//! | part | namespace | does |
//! |---|---|---|
//! | [`server`] | host | answers the daemon |
//! | [`closings`] | `brood` | hears which taps have been closed |
//! | [`keeper`] | `brood` | takes taps back, cleans them and makes more |
//! | [`filter`] | `brood` | puts policies and [`private`] networks in force, as [`elements`] of the [`table`] |
//! | [`cutter`] | `brood` | ends the connections that a change has forbidden |
//! | [`census`] | `brood` | holds each key to its share of conntrack |
//! | [`watch`] | both | notices when our tables, or the host's [`forwarding`], are changed |
//! | [`names`] | host | answers the resolver |
//! | [`dns`] | host | the resolver: a process with no privileges, which alone parses what guests send |

mod backlog;
mod census;
mod closings;
mod conntrack;
mod cutter;
mod dns;
mod elements;
mod filter;
mod forwarding;
mod guest;
mod keeper;
mod layout;
mod limit_rules;
mod meters;
mod names;
mod netlink;
mod nftables;
mod prefixes;
mod prepare;
mod private;
mod reach;
mod reset;
mod rules;
mod server;
mod shares;
mod start;
mod state;
mod table;
mod tap;
mod tools;
mod watch;

use anyhow::{Result, bail};
use std::process::ExitCode;

const USAGE: &str = "usage: brood-net prepare | serve (started by brood-net.socket)";

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("brood-net: {error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["prepare"] => prepare::prepare(),
        ["serve"] => start::serve(),
        // How `serve` starts its resolver.
        ["resolve"] => dns::resolve(),
        _ => bail!(USAGE),
    }
}
