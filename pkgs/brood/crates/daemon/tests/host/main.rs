//! The whole daemon, with its database, its files and its API, on a host whose workers are fakes.
//!
//! Each test has a host of its own in a temporary folder, and needs no KVM and no privileges. What takes a real guest,
//! worker, zygote, firewall, file system or systemd, or the CLI, is in the lab's scenarios.
//!
//! `support/host.rs` has what a test can do to its host, `support/fake/machine.rs` the faults that it can cause, and
//! `support/fake/commands.rs` the scripts that a fake guest runs.

mod support;

mod api;
mod backups;
mod bulk;
mod capacity;
mod cells;
mod checkpoints;
mod configuration;
mod crashes;
mod daemon_crashes;
mod diffs;
mod disk_only;
mod dockerfiles;
mod drain;
mod dropped_requests;
mod e2b_files;
mod e2b_history;
mod e2b_ports;
mod e2b_retention;
mod e2b_templates;
mod e2b_volumes;
mod faults;
mod keys;
mod leases;
mod observability;
mod pools;
mod ports;
mod quotas;
mod removals;
mod restarts;
mod templates;
mod tenants;
mod undo;
mod volumes;
