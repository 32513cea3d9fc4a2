//! Making and removing volumes, and opening them for a guest.
//!
//! The ledger says who may have one. A lock on the file, which a worker holds until it is gone, keeps the next
//! sandbox from mounting it while the last is still writing it out.

use super::registry::Registry;
use super::volume_vms::VolumeVms;
use crate::error::{Context, Error, Result};
use crate::host::keys::Caller;
use crate::host::quotas::{Amounts, Intent, Ledger};
use crate::refuse;
use crate::state::disks;
use crate::state::names::owner_of;
use crate::support::{blocking, to_completion};
use crate::templates::build::bare_template;
use crate::templates::launch;
use crate::vm::{Equipment, Launcher, OpenedVolume, Urgency};
use brood_api::{CreateVolume, Mount, Volume, limits};
use brood_wire::agent;
use brood_wire::worker::Call;
use std::fs::{File, TryLockError};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

const DEFAULT_MIB: u32 = 10 << 10;
const MAX_VOLUMES: usize = 4096;
const LOCK_INTERVAL: Duration = Duration::from_millis(5);

pub struct Volumes {
    launcher: Arc<Launcher>,
    ledger: Arc<Ledger>,
    registry: Arc<Registry>,
    pub(super) vms: Arc<VolumeVms>,
    /// One journal is replayed at a time.
    replaying: tokio::sync::Mutex<()>,
}

impl Volumes {
    pub(super) fn new(launcher: Arc<Launcher>, ledger: Arc<Ledger>, registry: Arc<Registry>) -> Self {
        let vms = Arc::new(VolumeVms::new(launcher.clone(), ledger.clone()));
        Self { launcher, ledger, registry, vms, replaying: Default::default() }
    }

    pub async fn create(self: &Arc<Self>, caller: &Caller, request: CreateVolume) -> Result<Volume> {
        let name = caller.qualify(&request.name);
        let mib = request.size_mib.unwrap_or(DEFAULT_MIB);
        limits::disk(mib).map_err(Error::bad_request)?;
        let amounts = Amounts { volumes: 1, ..Amounts::storage(mib.into()) };
        let reservation = self.ledger.reserve(Intent::new(caller.owner().as_deref(), amounts))?;
        let volumes = self.clone();
        to_completion(async move {
            // The quota counts it until it exists, even if the client hangs up.
            let _reservation = reservation;
            volumes.format(&name, mib).await
        })
        .await
    }

    async fn format(&self, name: &str, mib: u32) -> Result<Volume> {
        let host = &self.launcher.host;
        host.volumes.path(name)?;
        host.capacity.check_disk()?;
        if host.volumes.list()?.len() >= MAX_VOLUMES {
            refuse!(AtCapacity, "this host has its limit of {MAX_VOLUMES} volumes");
        }
        let staging = host.store.staging()?;
        let staged = staging.path().join("volume");
        let formatted = blocking(move || disks::format(&staged, mib, true).map(|()| staged)).await?;
        host.volumes.add(name, formatted).await?;
        host.volumes.get(name)
    }

    pub fn list(&self, caller: &Caller) -> Result<Vec<Volume>> {
        let mut volumes = self.launcher.host.volumes.list()?;
        volumes.retain(|volume| caller.sees(owner_of(&volume.name)));
        self.add_sandboxes(&mut volumes);
        Ok(volumes)
    }

    pub fn get(&self, caller: &Caller, name: &str) -> Result<Volume> {
        let mut volume = self.launcher.host.volumes.get(&caller.qualify(name))?;
        self.add_sandboxes(std::slice::from_mut(&mut volume));
        Ok(volume)
    }

    fn add_sandboxes(&self, volumes: &mut [Volume]) {
        for sandbox in self.registry.list(|sandbox| sandbox.is_alive() && !sandbox.profile.volumes.is_empty())
        {
            let is_mounted = |volume: &&mut Volume| {
                sandbox.profile.volumes.iter().any(|mount| mount.volume == volume.name)
            };
            for volume in volumes.iter_mut().filter(is_mounted) {
                volume.sandboxes.push(sandbox.id().into());
            }
        }
    }

    /// Refuses a volume that a running or paused sandbox has.
    pub async fn remove(&self, caller: &Caller, name: &str) -> Result<()> {
        let name = caller.qualify(name);
        self.check_unused(&name)?;
        let _turn = self.vms.make_way(&name, false).await;
        // A create may have come meanwhile.
        self.check_unused(&name)?;
        self.launcher.host.volumes.remove(&name)
    }

    fn check_unused(&self, name: &str) -> Result<()> {
        match self.ledger.users_of(name).first() {
            Some(user) => refuse!(Conflict, "the volume {name} is in use by {}", user.name),
            None => Ok(()),
        }
    }

    /// Ends the VMs that serve calls on these volumes, so that a sandbox can have their part of its key's quotas.
    pub(super) async fn make_way(&self, mounts: &[Mount]) {
        for mount in mounts {
            // It is boxed so that a create with no volume need not copy its large future.
            Box::pin(self.vms.make_way(&mount.volume, mount.read_only)).await;
        }
    }

    pub(super) async fn open(&self, mounts: &[Mount]) -> Result<Vec<OpenedVolume>> {
        let mut opened = Vec::new();
        for mount in mounts {
            // It is boxed so that a create with no volume need not copy its large future.
            opened.push(Box::pin(self.open_one(mount)).await?);
        }
        Ok(opened)
    }

    async fn open_one(&self, Mount { volume, path, read_only }: &Mount) -> Result<OpenedVolume> {
        let mut file = self.lock(volume, *read_only).await?;
        if *read_only && needs_replay(&file)? {
            drop(file);
            let replayed = self.replay(volume).await;
            replayed
                .with_context(|| format!("cannot recover the volume {volume}, whose last writer crashed"))?;
            file = self.lock(volume, true).await?;
        }
        Ok(OpenedVolume { mount: agent::Volume { path: path.clone(), read_only: *read_only }, file })
    }

    /// Opens the volume's file, once no worker holds a lock on it that is in the way.
    pub async fn lock(&self, name: &str, read_only: bool) -> Result<File> {
        let _turn = self.vms.make_way(name, read_only).await;
        let locking = async {
            loop {
                match self.try_lock(name, read_only)? {
                    Some(file) => return Ok(file),
                    None => tokio::time::sleep(LOCK_INTERVAL).await,
                }
            }
        };
        let what = format!("waiting for the last sandbox to let go of the volume {name}");
        self.launcher.in_time(&what, locking).await
    }

    /// Returns `None` if a worker's lock is in the way.
    pub(super) fn try_lock(&self, name: &str, read_only: bool) -> Result<Option<File>> {
        let files = &self.launcher.host.volumes;
        files.get(name)?;
        let file = File::options().read(true).write(!read_only).open(files.path(name)?);
        let file = file.with_context(|| format!("cannot open the volume {name}"))?;
        match if read_only { file.try_lock_shared() } else { file.try_lock() } {
            Ok(()) => Ok(Some(file)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    /// A reader cannot replay a journal, and the host must not parse what a guest wrote. So a VM of our own does it.
    async fn replay(&self, name: &str) -> Result<()> {
        let launcher = &*self.launcher;
        let _replaying = self.replaying.lock().await;
        if !needs_replay(&self.lock(name, true).await?)? {
            return Ok(());
        }
        let mount = agent::Volume { path: "/volume".into(), read_only: false };
        let volumes = &[OpenedVolume { mount, file: self.lock(name, false).await? }];
        let template = bare_template(&launcher.host, "(recovery)").await?;
        let (worker, _) = launcher.blank(template.spec.shape, Urgency::Request).await?;
        launch::boot(launcher, &worker, &template, &template.spec.network).await?;
        launcher.equip(&worker, &Equipment { volumes, ..Equipment::default() }).await?;
        launcher.in_time("writing it out", worker.call(Call::Seal, Vec::new())).await.map(drop)
    }
}

/// Whether ext4's superblock says that it is mounted for writing, as it does after a crash.
pub(super) fn needs_replay(volume: &File) -> Result<bool> {
    const INCOMPATIBLE_FEATURES: u64 = 1024 + 0x60;
    const RECOVER: u8 = 4;
    let mut features = [0];
    volume.read_exact_at(&mut features, INCOMPATIBLE_FEATURES)?;
    Ok(features[0] & RECOVER != 0)
}
