//! The zygote forks a jailed worker for each VM. It is privileged, so it is small, has one thread,
//! and hears nothing but ids and sizes. Workers run this same program, with no exec.

mod cgroups;
mod child;
mod fork;
mod jail;
mod networks;
mod placement;
mod seccomp;
mod server;

use anyhow::{Result, bail};
use std::process::ExitCode;

const USAGE: &str = "usage: brood-zygote serve CGROUP | hold (started by brood-zygote.socket)";

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("brood-zygote: {error:#}");
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", cgroup] => server::start(cgroup),
        // How the zygote re-executes itself, without dropping the daemon.
        ["resume", cgroup, listener, ref client @ ..] => {
            server::serve(cgroup, listener.parse()?, client.first().map(|fd| fd.parse()).transpose()?)
        }
        // systemd keeps a delegated cgroup only while its unit has a process.
        ["hold"] => loop {
            std::thread::park();
        },
        _ => bail!(USAGE),
    }
}
