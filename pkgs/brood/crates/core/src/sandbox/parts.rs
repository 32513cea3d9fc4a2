//! What all sandboxes share.

use super::ports::PortTable;
use super::registry::Registry;
use super::transfer::streams::TransferRoom;
use super::volumes::Volumes;
use crate::host::Host;
use crate::host::quotas::Ledger;
use crate::pools::Pools;
use crate::support::NamedLocks;
use crate::templates::{Declared, Templates};
use crate::vm::Launcher;
use std::sync::Arc;

pub struct Sandboxes {
    pub registry: Arc<Registry>,
    pub volumes: Arc<Volumes>,
    pub(super) host: Arc<Host>,
    pub(super) ledger: Arc<Ledger>,
    pub(super) launcher: Arc<Launcher>,
    pub(super) templates: Arc<Templates>,
    pub(super) declared: Arc<Declared>,
    pub(super) pools: Arc<Pools>,
    pub(super) ports: PortTable,
    /// The exports, imports and backups that may yet start.
    pub(crate) transfer_room: TransferRoom,
    /// Creates with one idempotency key take turns.
    pub(super) idempotency_locks: NamedLocks,
    /// So do attempts to take in one stored sandbox, or one unclaimed entry.
    pub(super) take_in_locks: NamedLocks,
}

impl Sandboxes {
    pub fn new(
        registry: Arc<Registry>,
        templates: Arc<Templates>,
        declared: Arc<Declared>,
        pools: Arc<Pools>,
    ) -> Self {
        let launcher = pools.snapshots.launcher.clone();
        let ledger = templates.ledger.clone();
        Self {
            volumes: Arc::new(Volumes::new(launcher.clone(), ledger.clone(), registry.clone())),
            host: launcher.host.clone(),
            ports: PortTable::default(),
            idempotency_locks: NamedLocks::default(),
            take_in_locks: NamedLocks::default(),
            transfer_room: TransferRoom::default(),
            registry,
            ledger,
            launcher,
            templates,
            declared,
            pools,
        }
    }
}
