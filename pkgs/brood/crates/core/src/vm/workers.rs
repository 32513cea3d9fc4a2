//! Getting hold of workers: new ones from the zygote, and those that an earlier daemon left.

use super::claim::{Claim, lease_path};
use super::network::NetworkClient;
use super::platform::{Platform, Urgency, outlasting_restarts};
use super::worker::Worker;
use crate::error::{Context, Result};
use crate::host::Host;
use crate::state::pins::{Held, Pins};
use crate::state::record::Record;
use crate::support::{random_hex, watch_readable};
use brood_wire::worker::Call;
use brood_wire::zygote::{Shape, Spawn};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::UnixStream;

/// The time between two looks for a worker that is on its way out.
const EXIT_INTERVAL: Duration = Duration::from_millis(20);

pub struct Workers {
    pub platform: Arc<dyn Platform>,
    pub network: NetworkClient,
    host: Arc<Host>,
}

impl Workers {
    pub(super) fn new(host: Arc<Host>, platform: Arc<dyn Platform>) -> Self {
        Self { network: NetworkClient(platform.clone()), platform, host }
    }

    pub fn claim(&self, id: &str) -> Claim {
        Claim::new(id, &self.host.settings.now().config, self.platform.clone())
    }

    /// Kills the worker if it lives, and removes its files.
    pub fn discard(&self, id: &str) {
        drop(self.claim(id));
    }

    /// Returns the ids that have files. GC roots, unlike the others, outlast a reboot.
    pub fn ids_on_file(&self) -> Result<BTreeSet<String>> {
        let config = &self.host.settings.now().config;
        let gc_roots = fs::read_dir(&config.gc_roots_dir).into_iter().flatten();
        let mut ids = BTreeSet::new();
        for entry in fs::read_dir(&config.workers_dir)?.chain(gc_roots) {
            ids.insert(entry?.path().file_stem().unwrap_or_default().to_string_lossy().into());
        }
        Ok(ids)
    }

    /// Returns what [`Worker::write_lease_file`] wrote, if it is whole.
    pub fn read_lease_file(&self, id: &str) -> Option<Record> {
        let json = fs::read(lease_path(&self.host.settings.now().config, id)).ok()?;
        Record::decode(&json).ok()
    }

    pub fn new_id(&self) -> String {
        format!("{}{}", self.host.id, random_hex::<7>())
    }

    /// Returns as soon as the worker is forked. Its id becomes its sandbox's.
    pub async fn spawn(&self, shape: Shape, urgency: Urgency) -> Result<Worker> {
        outlasting_restarts(|| self.spawn_once(self.new_id(), shape, urgency)).await
    }

    /// Spawns the worker of a paused sandbox, whose last one may still be on its way out.
    pub async fn spawn_again(&self, id: &str, shape: Shape) -> Result<Worker> {
        outlasting_restarts(|| async {
            while self.platform.list().await?.iter().any(|(living, _)| living == id) {
                tokio::time::sleep(EXIT_INTERVAL).await;
            }
            self.spawn_once(id.into(), shape, Urgency::Request).await
        })
        .await
    }

    async fn spawn_once(&self, id: String, shape: Shape, urgency: Urgency) -> Result<Worker> {
        let settings = self.host.settings.now();
        let claim = self.claim(&id);
        let listener = UnixListener::bind(&claim.socket)
            .with_context(|| format!("cannot bind {}", claim.socket.display()))?;
        if let Some(release) = &settings.config.gc_root {
            std::os::unix::fs::symlink(release, &claim.gc_root)
                .with_context(|| format!("cannot make the GC root {}", claim.gc_root.display()))?;
        }
        let end_record = File::create_new(&claim.end_record)?;
        let stream = UnixStream::connect(&claim.socket).await?;
        let spawn = Spawn {
            id: id.clone(),
            shape,
            placement: settings.topology.place(shape),
            records_pages: urgency == Urgency::Recording,
        };
        let forking = self.platform.spawn(spawn, [listener.into(), end_record.into()], urgency);
        let (forked, attached) = tokio::join!(forking, self.network.attach(&id));
        let (pid, exit) = forked?;
        let (interface, tap) = attached?;
        let pins = Pins::new(self.host.store.clone(), &id, Held::new());
        let flow = self.host.bulk.new_flow();
        let worker = Worker::new(claim, pid, watch_readable(exit)?, stream, flow, Some(interface), pins);
        worker.tell(Call::Plug(interface), vec![tap.into()]);
        // The zygote is of our release, so its worker knows the call.
        worker.tell(Call::KeepFree(u64::from(settings.config.disk_reserve_mib) << 20), Vec::new());
        Ok(worker)
    }

    /// Connects to a worker that an earlier daemon left. Gives the claim back if the worker has just ended.
    pub async fn adopt(&self, id: &str, pid: u32, pins: Held) -> Result<Worker, Claim> {
        let pins = Pins::new(self.host.store.clone(), id, pins);
        let claim = self.claim(id);
        let exit = self.platform.watch(pid).and_then(|exit| watch_readable(exit).ok());
        // Connecting second shows that the pid was still this worker's.
        match (exit, UnixStream::connect(&claim.socket).await) {
            (Some(exit), Ok(stream)) => {
                Ok(Worker::new(claim, pid, exit, stream, self.host.bulk.new_flow(), None, pins))
            }
            _ => Err(claim),
        }
    }
}
