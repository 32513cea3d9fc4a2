//! The slow work that a sandbox's machine asks for, with the VM that it is done on.

use super::checkpoint_steps::{self, Prepared};
use super::lease::{label_of, lease_of};
use super::machine::{Amendment, Outcome, Pauser, Step};
use super::model::{Deadline, Paused, PausedBy, Profile, Running, Sandbox, Status};
use super::parts::Sandboxes;
use super::stored::to_record;
use super::view::Guest;
use crate::clock::Now;
use crate::error::{Context, Error, Result};
use crate::host::capacity::Promise;
use crate::host::policy;
use crate::host::quotas::{Amounts, Intent, Reservation};
use crate::state::defaults::Defaults;
use crate::state::kept::KeptItem;
use crate::state::record::check_supported;
use crate::state::store::{Artifact, ArtifactKind};
use crate::state::{saved, stamps};
use crate::vm::saving::{self, Hold};
use crate::vm::{Equipment, Start, Worker, WorkerClient};
use brood_api::ErrorCode;
use brood_wire::worker::{Call, Lease};
use std::path::Path;
use std::sync::Arc;

/// A sandbox's worker, with its shares of the host and of its key's quotas.
pub struct Vm {
    pub worker: Worker,
    /// `None` in an adopted sandbox, whose worker's label has them.
    defaults: Option<Arc<Defaults>>,
    /// It is given up as soon as the sandbox no longer shows as running.
    pub promise: Option<Promise>,
    /// It counts a resumed sandbox against its key's quotas, until that shows as running.
    pub reservation: Reservation,
    /// It lasts from a save until the worker is retired, or the save is abandoned.
    pub save: Option<PendingSave>,
}

pub struct PendingSave {
    _hold: Hold,
    _files: Arc<Artifact>,
    _reservation: Reservation,
}

/// What a rollback holds on to between two of its steps.
#[derive(Default)]
pub struct RollbackHolds {
    /// The checkpoint's files in `saved/`, until the sandbox shows with them.
    pub files: Option<Arc<Artifact>>,
    /// The old worker's share of the host, for the new one.
    pub promise: Option<Promise>,
}

impl Vm {
    pub fn new(worker: Worker, promise: Promise, defaults: Option<Arc<Defaults>>) -> Self {
        Self { worker, defaults, promise: Some(promise), reservation: Reservation::default(), save: None }
    }

    pub fn guest(&self) -> Guest {
        Guest { worker: self.worker.client(), defaults: self.defaults.clone() }
    }
}

/// A load puts the new VM into `vm`, even if it then fails. The other steps use the one that is there.
pub async fn take(
    shared: &Sandboxes,
    profile: &Profile,
    vm: &mut Option<Vm>,
    rollback: &mut RollbackHolds,
    step: Step,
) -> Result<Outcome> {
    const NO_VM: &str = "the sandbox has no worker";
    match step {
        Step::Save(sandbox, by) => {
            let vm = vm.as_mut().context(NO_VM)?;
            return unless_ended(vm.worker.client(), save(shared, vm, &sandbox, by)).await;
        }
        Step::Load { profile, paused, boot, deadline } => {
            let admission = admit(shared, &profile, paused.by, rollback.promise.take()).await?;
            return load(shared, vm, admission, profile, paused, boot, deadline).await;
        }
        Step::TakeCheckpoint { sandbox, checkpoints } => {
            let guest = vm.as_ref().context(NO_VM)?.guest();
            let worker = guest.worker.clone();
            let draft =
                unless_ended(worker, checkpoint_steps::capture(shared, guest, &sandbox.profile)).await?;
            let published = checkpoint_steps::publish(shared, sandbox.profile, checkpoints, draft).await;
            return published.map(Outcome::Checkpoints);
        }
        Step::RemoveCheckpoints { entry, ids, rest } => {
            if let Some(paused) = entry {
                keep_entry(shared, &paused).await?;
            }
            return checkpoint_steps::remove(shared, &profile.id, ids, rest).await.map(Outcome::Checkpoints);
        }
        Step::PrepareRollback { sandbox, checkpoint, rest } => {
            let Prepared { name, files, rest } =
                checkpoint_steps::prepare_rollback(shared, &sandbox, &checkpoint, rest).await?;
            rollback.files = Some(files);
            return Ok(Outcome::Prepared { files: name, rest });
        }
        Step::Close(console) => return Ok(close(shared, profile, vm.as_ref(), console).await),
        Step::Continue(paused) => let_run(shared, vm.as_ref().context(NO_VM)?, &paused).await?,
        Step::Amend(sandbox, what) => {
            let vm = vm.as_ref().context(NO_VM)?;
            unless_ended(vm.worker.client(), amend(shared, vm, &sandbox, what)).await?;
        }
        Step::WriteOutVolumes => write_out_volumes(shared, &vm.as_ref().context(NO_VM)?.worker).await?,
        Step::KeepEntry(paused) => keep_entry(shared, &paused).await?,
        Step::Commit(sandbox, console) => {
            let record = to_record(&sandbox);
            if sandbox.is_running() {
                vm.as_ref().context(NO_VM)?.worker.write_lease_file(&record);
            }
            shared.host.db.commit_sandbox(&record, console).await?;
        }
    }
    Ok(Outcome::Done)
}

/// Gives the work up when the worker ends, so that a removal waits neither for the disk nor for `brood-net`.
async fn unless_ended<T>(worker: WorkerClient, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        outcome = work => outcome,
        ending = worker.ended() => Err(Error::new(ending.code, &ending.reason)),
    }
}

pub async fn keep_entry(shared: &Sandboxes, paused: &Sandbox) -> Result<()> {
    shared.host.keeper.keep(KeptItem::Sandbox(to_record(paused).into())).await
}

async fn save(shared: &Sandboxes, vm: &mut Vm, sandbox: &Sandbox, by: Pauser) -> Result<Outcome> {
    let Sandboxes { host, launcher, ledger, .. } = shared;
    let profile = &sandbox.profile;
    let defaults = vm.guest().defaults(launcher).await?;
    let mut reservation = Reservation::default();
    if by != Pauser::Drain {
        reservation =
            ledger.reserve(Intent::new(sandbox.owner(), Amounts::storage(profile.storage_mib())))?;
        host.capacity.check_disk_for_pause(profile.shape)?;
    }
    let staging = host.store.staging()?;
    let hold = if by.keeps_only_disk(profile) {
        saving::save_disk_into(launcher, &vm.worker, staging.path()).await?
    } else if by == Pauser::Drain {
        // The next boot may fall back to the first release, which loads no diffs.
        saving::save_whole_into(launcher, &vm.worker, &profile.id, staging.path()).await?
    } else {
        saving::save_into(launcher, &vm.worker, &profile.id, staging.path()).await?
    };
    saved::write_defaults(staging.path(), &defaults).await?;
    let (name, files) = host.keeper.publish(staging, &profile.id).await?;
    let console = launcher.in_time("reaching the worker", vm.worker.console()).await?;
    vm.save = Some(PendingSave { _hold: hold, _files: files, _reservation: reservation });
    Ok(Outcome::Saved { files: name, console })
}

/// Finds a sandbox that is to be loaded its place on the host and in its key's quotas. One that comes with the `promise`
/// of its last worker has never left its place.
async fn admit(
    shared: &Sandboxes,
    profile: &Profile,
    paused_by: PausedBy,
    promise: Option<Promise>,
) -> Result<(Promise, Reservation)> {
    let Sandboxes { host, ledger, .. } = shared;
    if let Some(promise) = promise {
        return Ok((promise, Reservation::default()));
    }
    shared.volumes.make_way(&profile.volumes).await;
    let reservation =
        ledger.reserve(Intent::new(profile.owner.as_deref(), Amounts::running(1, profile.shape)))?;
    check_supported(&profile.requires)?;
    let promise = match paused_by {
        PausedBy::Drain => host.capacity.admit_drained_sandbox(profile.shape)?,
        PausedBy::Owner | PausedBy::Crash => host.capacity.admit_sandbox(profile.shape, profile.purpose)?,
    };
    Ok((promise, reservation))
}

async fn load(
    shared: &Sandboxes,
    slot: &mut Option<Vm>,
    (promise, reservation): (Promise, Reservation),
    profile: Arc<Profile>,
    paused: Paused,
    boot: bool,
    deadline: Option<Deadline>,
) -> Result<Outcome> {
    let Sandboxes { host, launcher, .. } = shared;
    let id = &profile.id;
    let files = host.store.hold(ArtifactKind::Saved, &paused.pause.files);
    if !boot {
        let record = to_record(&Sandbox { profile: profile.clone(), status: Status::Paused(paused) });
        stamps::check_memory(&record, &host.store).map_err(|error| advise_to_boot(id, error))?;
    }
    let defaults = Arc::new(saved::read_defaults(&files.path).await?);
    let worker =
        launcher.in_time("starting the worker", launcher.workers.spawn_again(id, profile.shape)).await?;
    let worker = &slot.insert(Vm { reservation, ..Vm::new(worker, promise, Some(defaults.clone())) }).worker;

    let now = Now::read();
    let running = Running::new(worker.pid, worker.address(), deadline.or_else(|| profile.deadline_from(now)));
    let resumed = Sandbox { profile: profile.clone(), status: Status::Running(running.clone()) };
    let mut lease = lease_of(&resumed, &defaults)?;
    // After a rollback, only the rest of the timeout is left.
    lease.timeout = lease.timeout.and(resumed.time_left(now));
    match bring_back(shared, worker, &resumed, &defaults, lease, &files.path, boot).await {
        Ok(()) => Ok(Outcome::Loaded(running)),
        Err(error) if boot => Err(error),
        Err(error) => Err(advise_to_boot(id, error)),
    }
}

async fn bring_back(
    shared: &Sandboxes,
    worker: &Worker,
    sandbox: &Sandbox,
    defaults: &Defaults,
    lease: Lease,
    folder: &Path,
    boot: bool,
) -> Result<()> {
    let Sandboxes { host, launcher, .. } = shared;
    let profile = &sandbox.profile;
    let volumes = shared.volumes.open(&profile.volumes).await?;
    let root = host.store.image(&profile.image_id).open_image()?;
    let settings = host.settings.now();
    let start = if boot {
        Start::Boot {
            files: &settings.boot_files,
            kernel: defaults.origin.kernel.as_deref(),
            disk: saved::open_disk(folder)?,
        }
    } else {
        Start::Load { folder, volumes: &volumes }
    };
    launcher.bring_up(worker, &profile.network, root, start).await?;
    worker.skip_commands_to(profile.next_command.unwrap_or_default());
    let equipment = Equipment {
        owner: sandbox.owner(),
        private_network: profile.private_network.as_ref(),
        volumes: &[],
        cpus: profile.limits.cpus,
    };
    launcher.equip(worker, &equipment).await?;
    if boot {
        // This comes as late as it can, so that an earlier failure leaves the memory whole.
        spoil_memory_if_it_writes(profile, folder);
        // They are mounted before the row says that it runs, since no later daemon would mount them.
        launcher.equip(worker, &Equipment { volumes: &volumes, ..Equipment::default() }).await?;
    }
    launcher.lease(worker, lease).await.map(drop)
}

async fn let_run(shared: &Sandboxes, vm: &Vm, paused: &Sandbox) -> Result<()> {
    let Err(error) = shared.launcher.let_run(&vm.worker).await else { return Ok(()) };
    if let Some(pause) = paused.pause() {
        spoil_memory_if_it_writes(
            &paused.profile,
            &shared.host.store.folder(ArtifactKind::Saved).join(&pause.files),
        );
    }
    Err(advise_to_boot(paused.id(), error))
}

/// Once a guest may have written to its volumes, what the saved memory knows of them is wrong.
fn spoil_memory_if_it_writes(profile: &Profile, folder: &Path) {
    if profile.writes_to_volumes()
        && let Err(error) = saved::spoil_memory(folder)
    {
        // The next resume compares the volumes with their stamps.
        tracing::warn!(id = profile.id, "cannot discard the saved memory of {}: {error}", profile.id);
    }
}

fn advise_to_boot(id: &str, error: Error) -> Error {
    if !matches!(error.code, ErrorCode::BadSnapshot | ErrorCode::GuestFailed) {
        return error;
    }
    let advice =
        format!("`brood resume --boot {id}` boots from its disk, with its files but not its processes");
    Error::new(ErrorCode::CannotRestore, format!("its memory cannot be restored: {error}; {advice}"))
}

async fn amend(shared: &Sandboxes, vm: &Vm, sandbox: &Sandbox, what: Amendment) -> Result<()> {
    let launcher = &shared.launcher;
    let profile = &sandbox.profile;
    let defaults = vm.guest().defaults(launcher).await?;
    let label = label_of(sandbox, &defaults)?;
    match what {
        Amendment::Timeout => {
            let call = Call::Extend { label, timeout: profile.worker_timeout() };
            launcher.in_time("reaching the worker", vm.worker.call(call, Vec::new())).await?;
        }
        Amendment::Network | Amendment::Label => {
            if what == Amendment::Network {
                launcher.workers.network.set_policy(&profile.id, &profile.network).await?;
            }
            let network_bytes_per_second = policy::bytes_per_second(&profile.network);
            vm.worker.tell(Call::Amend { label, network_bytes_per_second }, Vec::new());
        }
    }
    Ok(())
}

/// Does nothing for a guest that has ended already.
async fn write_out_volumes(shared: &Sandboxes, worker: &Worker) -> Result<()> {
    if worker.ending().is_some() {
        return Ok(());
    }
    let written = saving::write_out_volumes(&shared.launcher, worker).await;
    written.context("its last writes to its volumes are lost")
}

async fn close(shared: &Sandboxes, profile: &Profile, vm: Option<&Vm>, mut console: Vec<u8>) -> Outcome {
    let mut lost_writes = None;
    if let Some(Vm { worker, .. }) = vm {
        if profile.writes_to_volumes() {
            lost_writes =
                Box::pin(write_out_volumes(shared, worker)).await.err().map(|error| error.to_string());
        }
        if worker.ending().is_none() {
            console = shared.launcher.in_probe_time(worker.console()).await.unwrap_or_default();
        }
        worker.kill("it has ended");
    }
    Outcome::Closed { console, lost_writes }
}
