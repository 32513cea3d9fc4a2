//! Leased sandboxes: climbing down the ladder to create one, and keeping track of it afterwards.

use crate::db::Db;
use crate::defaults::{Defaults, check_env};
use crate::error::{code_of, refuse};
use crate::label::Label;
use crate::launcher::Launcher;
use crate::pools::{Pools, Refill};
use crate::settings::Live;
use crate::template::Template;
use crate::worker::{Ending, Line, Worker};
use crate::{lock, snapshots};
use anyhow::{Context, Result};
use brood_proto::api::{CreateSandbox, ErrorCode, Sandbox, SandboxState, Source, Timings};
use brood_proto::worker::{Call, Phases};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

struct Entry {
    record: Sandbox,
    /// `None` once it has ended.
    worker: Option<Worker>,
    /// `None` in an adopted sandbox, whose worker's label has them.
    defaults: Option<Arc<Defaults>>,
    /// Whether it outlives the request that created it, and so is in the database.
    keep: bool,
    /// A `run` of an earlier daemon, whose client has yet to come back.
    orphan: bool,
}

pub struct Sandboxes {
    entries: Mutex<HashMap<String, Entry>>,
    /// Has one more holder for each create in progress.
    creating: Arc<()>,
    settings: Live,
    db: Db,
    launcher: Arc<Launcher>,
    pools: Arc<Pools>,
}

/// A new sandbox, for as long as the request that made it lasts. Dropping it does all that can wait
/// until after the reply: the refill, a missing snapshot, and the end of a sandbox that is not kept.
pub struct Created {
    pub record: Sandbox,
    pub line: Line,
    template: Arc<Template>,
    launcher: Arc<Launcher>,
    _run: Option<Run>,
    _refills: Vec<Refill>,
}

/// Deletes a sandbox that is not kept, when its command's request ends.
pub struct Run(Arc<Sandboxes>, String);

impl Drop for Run {
    fn drop(&mut self) {
        lock(&self.0.entries).remove(&self.1);
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        if self.record.source == Source::Cold {
            snapshots::ensure_in_background(self.launcher.clone(), self.template.clone());
        }
    }
}

/// One create, on its way down the ladder.
struct Attempt<'a> {
    template: &'a Template,
    defaults: &'a Defaults,
    keep: bool,
    arrival: Instant,
    warning: Option<String>,
    refills: Vec<Refill>,
}

impl Sandboxes {
    pub fn new(settings: Live, db: Db, launcher: Arc<Launcher>, pools: Arc<Pools>) -> Self {
        Self { entries: Mutex::default(), creating: Arc::default(), settings, db, launcher, pools }
    }

    pub async fn create(
        self: &Arc<Self>,
        template: Arc<Template>,
        request: &CreateSandbox,
        keep: bool,
        arrival: Instant,
    ) -> Result<Created> {
        check_env(&request.env)?;
        let (_creating, limit) = (self.creating.clone(), self.settings.now().config.max_sandboxes.get());
        if lock(&self.entries).len() + Arc::strong_count(&self.creating) - 1 > limit {
            refuse!(
                AtCapacity,
                "this host has its limit of {limit} sandboxes; remove some, or raise max_sandboxes"
            );
        }
        let defaults = Arc::new(template.defaults.with_env(&request.env));
        let mut attempt = Attempt {
            template: &template,
            defaults: &defaults,
            keep,
            arrival,
            warning: None,
            refills: Vec::new(),
        };
        let (worker, record) = (self.descend(&mut attempt, request.source).await)
            .with_context(|| format!("cannot create a sandbox of {}", template.name))?;
        let (line, _refills) = (worker.line(), attempt.refills);
        self.track(Entry {
            record: record.clone(),
            worker: Some(worker),
            defaults: Some(defaults),
            keep,
            orphan: false,
        });
        if keep {
            self.db.put_sandbox(record.clone(), Vec::new());
        }
        let _run = (!keep).then(|| Run(self.clone(), record.id.clone()));
        Ok(Created { record, line, template, launcher: self.launcher.clone(), _run, _refills })
    }

    /// Takes the highest rung that is ready, and never waits for a higher one.
    async fn descend(&self, attempt: &mut Attempt<'_>, only: Option<Source>) -> Result<(Worker, Sandbox)> {
        if let Some(source) = only {
            let Some(created) = self.try_rung(attempt, source).await? else {
                refuse!(NotReady, "the rung {source} has nothing ready");
            };
            return Ok(created);
        }
        for source in [Source::Hot, Source::Parked, Source::Restore] {
            match self.try_rung(attempt, source).await {
                Ok(Some(created)) => return Ok(created),
                Ok(None) => {}
                Err(error) if code_of(&error) == ErrorCode::BadSnapshot => {
                    attempt.warning = Some(format!("{error:#}"))
                }
                // A host that is too slow or broken to restore would only do worse at booting.
                Err(error) if source == Source::Restore => return Err(error),
                Err(error) => {
                    tracing::warn!(template = attempt.template.name, "a {source} member failed: {error:#}")
                }
            }
        }
        self.try_rung(attempt, Source::Cold).await?.context("the cold rung is always ready")
    }

    /// `None` if the rung has nothing ready.
    async fn try_rung(&self, attempt: &mut Attempt<'_>, source: Source) -> Result<Option<(Worker, Sandbox)>> {
        let template = attempt.template;
        if source == Source::Restore && !template.snapshot.exists() {
            return Ok(None);
        }
        let (worker, setup) = match self.pools.take(template, source) {
            Some((worker, refill)) => {
                attempt.refills.push(refill);
                (worker, Duration::ZERO)
            }
            None if matches!(source, Source::Hot | Source::Parked) => return Ok(None),
            None => self.launcher.blank(template.spec.shape).await?,
        };
        let launch = match source {
            Source::Hot | Source::Parked => Phases::default(),
            Source::Restore => self.launcher.restore(&worker, template).await?,
            Source::Cold => self.launcher.boot(&worker, template).await?.0,
        };
        let mut record = Sandbox {
            id: worker.id.clone(),
            template: template.name.clone(),
            state: SandboxState::Running,
            source,
            worker_pid: Some(worker.pid),
            vcpus: template.spec.shape.vcpus,
            memory_mib: template.spec.shape.memory_mib,
            created_at: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
            timings: timings(attempt.arrival, setup, &[launch]),
            warning: attempt.warning.clone(),
            end_reason: None,
        };
        // The worker has the lease before the client hears of it, so a daemon that dies now neither
        // loses the sandbox nor hands it out again.
        let label =
            Label::Lease { sandbox: record.clone(), defaults: attempt.defaults.clone(), keep: attempt.keep };
        let lease = worker.call_until_ready(Call::Lease(label.encode()), Vec::new());
        let wake = match source {
            // A member that is too slow for a probe is not worth waiting for.
            Source::Hot | Source::Parked => {
                tokio::time::timeout(self.settings.now().config.probe_timeout, lease)
                    .await
                    .context("it did not answer")??
            }
            Source::Restore | Source::Cold => self.launcher.in_time("handing over the guest", lease).await?,
        };
        record.timings = timings(attempt.arrival, setup, &[launch, wake]);
        Ok(Some((worker, record)))
    }

    /// Takes in a sandbox that an earlier daemon created, whether or not it has ended since.
    pub fn adopt(self: &Arc<Self>, record: Sandbox, worker: Result<Worker, Option<Ending>>, keep: bool) {
        let id = record.id.clone();
        let (worker, ending) = worker.map_or_else(|ending| (None, ending), |worker| (Some(worker), None));
        self.track(Entry { record, worker, defaults: None, keep, orphan: !keep });
        if let Some(ending) = ending {
            self.mark_ended(&id, &ending);
        }
    }

    /// If `command` is the one that an orphaned `run` was made for, its new request takes it over.
    pub async fn resume_run(self: &Arc<Self>, id: &str, command: u64) -> Result<Option<Run>> {
        let is_first = self.line(id)?.hello().await?.leased_at == Some(command);
        let resumed = lock(&self.entries)
            .get_mut(id)
            .is_some_and(|entry| is_first && std::mem::take(&mut entry.orphan));
        Ok(resumed.then(|| Run(self.clone(), id.into())))
    }

    /// Kills the commands and runs of earlier daemons whose clients have not come back.
    pub fn give_up_on_clients(&self) {
        let mut entries = lock(&self.entries);
        entries.retain(|_, entry| !entry.orphan);
        let adopted = entries.values().filter(|entry| entry.defaults.is_none());
        for line in adopted.filter_map(|entry| entry.worker.as_ref().map(Worker::line)) {
            tokio::spawn(async move { line.call(Call::AbandonDetached, Vec::new()).await });
        }
    }

    fn track(self: &Arc<Self>, entry: Entry) {
        let id = entry.record.id.clone();
        let watched = entry.worker.as_ref().filter(|_| entry.keep).map(Worker::line);
        lock(&self.entries).insert(id.clone(), entry);
        if let Some(line) = watched {
            let sandboxes = self.clone();
            tokio::spawn(async move { sandboxes.mark_ended(&id, line.ended().await) });
        }
    }

    fn mark_ended(&self, id: &str, ending: &Ending) {
        if let Some(Entry { record, worker, .. }) = lock(&self.entries).get_mut(id) {
            tracing::info!(sandbox = id, "ended: {}", ending.reason);
            (*worker, record.worker_pid) = (None, None);
            (record.state, record.end_reason) = (SandboxState::Ended, Some(ending.reason.clone()));
            self.db.put_sandbox(record.clone(), ending.console.clone());
        }
    }

    fn with<T>(&self, id: &str, read: impl FnOnce(&Entry) -> T) -> Result<T> {
        let Some(value) = lock(&self.entries).get(id).map(read) else {
            refuse!(NotFound, "there is no sandbox {id:?}; `brood ls` lists them");
        };
        Ok(value)
    }

    pub fn get(&self, id: &str) -> Result<Sandbox> {
        self.with(id, |entry| entry.record.clone())
    }

    /// Oldest first.
    pub fn list(&self) -> Vec<Sandbox> {
        let mut records: Vec<_> = lock(&self.entries).values().map(|entry| entry.record.clone()).collect();
        records.sort_by(|a, b| (&a.created_at, &a.id).cmp(&(&b.created_at, &b.id)));
        records
    }

    pub fn line(&self, id: &str) -> Result<Line> {
        match self.with(id, |entry| {
            entry.worker.as_ref().map(Worker::line).ok_or(entry.record.end_reason.clone())
        })? {
            Ok(line) => Ok(line),
            Err(reason) => refuse!(GuestFailed, "the sandbox {id} has ended: {}", reason.unwrap_or_default()),
        }
    }

    pub async fn defaults(&self, id: &str) -> Result<Arc<Defaults>> {
        if let Some(defaults) = self.with(id, |entry| entry.defaults.clone())? {
            return Ok(defaults);
        }
        match Label::of(self.launcher.in_time("reaching the worker", self.line(id)?.hello()).await?) {
            Some(Label::Lease { defaults, .. }) => Ok(Arc::new(defaults)),
            _ => anyhow::bail!("the worker of {id} holds no lease"),
        }
    }

    pub async fn console(&self, id: &str) -> Result<Vec<u8>> {
        match self.with(id, |entry| entry.worker.as_ref().map(Worker::line))? {
            Some(line) => self.launcher.in_time("reaching the worker", line.console()).await,
            None => self.db.console(id.into()).await,
        }
    }

    /// Works in any state. The kill and the teardown follow the reply.
    pub fn remove(&self, id: &str) -> Result<()> {
        if self.with(id, |entry| entry.keep)? {
            self.db.delete_sandbox(id.into());
        }
        lock(&self.entries).remove(id);
        Ok(())
    }
}

/// Orchestration is whatever the worker does not account for.
fn timings(arrival: Instant, blank_setup: Duration, steps: &[Phases]) -> Timings {
    let micros = |duration: Duration| duration.as_micros() as f64;
    let sum =
        |phase: fn(&Phases) -> Duration| steps.iter().map(|step| micros(phase(step))).fold(0.0, |a, b| a + b);
    let vmm_setup = micros(blank_setup) + sum(|step| step.vmm_setup);
    let (start, guest_ready, total) =
        (sum(|step| step.start), sum(|step| step.guest_ready), micros(arrival.elapsed()));
    Timings {
        orchestration_ms: (total - vmm_setup - start - guest_ready) / 1000.0,
        vmm_setup_ms: vmm_setup / 1000.0,
        start_ms: start / 1000.0,
        guest_ready_ms: guest_ready / 1000.0,
        total_ms: total / 1000.0,
    }
}
