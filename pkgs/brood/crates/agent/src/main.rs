//! PID 1 of every sandbox. It mounts the root, dials its worker over vsock and runs commands.
//!
//! It is static, single-threaded and small, because each page that it touches is a fault in every
//! clone. Being PID 1 also puts it out of the OOM killer's reach.

mod boot;
mod cgroups;
mod clock;
mod command;
mod etc;
#[cfg(test)]
mod fuzz;
mod identity;
mod launch;
mod network;
mod rehearsal;
mod server;
mod signals;
mod tasks;
mod user;
mod volumes;
mod waiting;

use anyhow::{Result, ensure};
use std::convert::Infallible;
use std::process::ExitCode;

fn main() -> ExitCode {
    let Err(error) = run();
    // The kernel panics when PID 1 exits, and the worker reports this line from the console.
    eprintln!("{}{error:#}", brood_wire::agent::LAST_WORDS);
    boot::flush_console();
    ExitCode::FAILURE
}

fn run() -> Result<Infallible> {
    ensure!(std::process::id() == 1, "this program only runs as PID 1 of a guest");
    server::Server::new(boot::prepare()?)?.run()
}
