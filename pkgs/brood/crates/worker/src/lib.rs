//! A worker is the process that holds one VM, the connection to its guest's agent, and its lease. It outlives the
//! daemon and the zygote, and ends when its guest does or when it is killed. The zygote forks and jails it.
//!
//! | module | job |
//! |---|---|
//! | `event_loop` | waits for the daemon, the guest, a client and the clock |
//! | `calls` | answers each of the daemon's calls |
//! | `saving` | saves a guest at work, and loads it again |
//! | `mapping` | maps the working set of a member while it waits |
//! | `session` | holds the state that those four work on |
//! | `control`, `guest`, `connection` | speak to the daemon, the agent and a pool's client |
//! | `commands`, `background` | keep track of commands, their output and their readers |
//! | `lease`, `freeze` | keep the lease's terms, and why the guest is frozen |
//! | `clock` | says when the guest must be told the time again |
//! | `refusal`, `ending` | say why a call failed, and why the worker ended |

mod background;
mod calls;
mod clock;
mod commands;
mod connection;
mod control;
mod ending;
mod event_loop;
mod freeze;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod guest;
mod lease;
mod mapping;
mod refusal;
mod saving;
mod session;

pub use ending::{fail, record_end_in};

use anyhow::Result;
use brood_vmm::{Config, Vm};
use brood_wire::zygote::Shape;
use session::Session;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::Instant;

pub struct Worker(Session);

impl Worker {
    /// Makes a VM that has no guest yet. The daemon connects to `listener`, and says what to load.
    pub fn new(
        kvm: OwnedFd,
        page_map: File,
        listener: OwnedFd,
        shape: Shape,
        records_pages: bool,
    ) -> Result<Self> {
        let began = Instant::now();
        let config = Config {
            vcpus: shape.vcpus,
            memory_mib: shape.memory_mib,
            vsock_port: brood_wire::agent::PORT,
            mac: brood_wire::net::GUEST_MAC,
            records_pages,
        };
        let vm = Vm::new(kvm, page_map, &config)?;
        let setup = began.elapsed();
        ending::CONSOLE.get_or_init(|| vm.console_reader());
        Ok(Self(Session::new(vm, listener, setup)))
    }

    /// Serves the daemon until the guest or its lease ends. It then writes the end record, and exits the process.
    pub fn run(self) -> ! {
        event_loop::run(self.0)
    }
}
