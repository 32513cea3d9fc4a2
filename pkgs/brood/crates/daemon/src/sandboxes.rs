//! The sandboxes that run or are paused, and the latest of those that have ended.

use crate::capacity::Promise;
use crate::db::Db;
use crate::defaults::Defaults;
use crate::error::{coded, refuse};
use crate::label::{Key, Label, Purpose, Record};
use crate::ladder::Leased;
use crate::launcher::Launcher;
use crate::lock;
use crate::published::Ports;
use crate::store::{Artifact, Kind};
use crate::worker::{Claim, Ending, Line, Worker};
use anyhow::Result;
use brood_proto::api::{EndCause, ErrorCode, OnTimeout, Sandbox, SandboxState};
use brood_proto::worker::Call;
use futures_util::future::OptionFuture;
use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use tokio::sync::{Notify, OwnedMutexGuard, SetOnce};

const CONSOLE_TAIL: usize = 2 << 10;

struct Entry {
    record: Record,
    /// While it runs.
    vm: Option<(Worker, Promise)>,
    /// Its root disk until it has ended, and its saved files while it is paused.
    pins: Vec<Arc<Artifact>>,
    /// Until it has ended.
    ports: Option<Ports>,
    /// `None` in an adopted sandbox, whose worker's label has them.
    defaults: Option<Arc<Defaults>>,
    /// A `run` of an earlier daemon, whose client has yet to come back.
    orphan: bool,
    /// After its end, while its console is on the way to the database.
    closing: Option<Arc<SetOnce<()>>>,
}

#[derive(Default)]
struct Registry {
    entries: HashMap<String, Entry>,
    /// Each idempotency key's sandbox.
    keys: HashMap<String, String>,
    /// Oldest first. Kept sandboxes have a list to themselves, so that runs cannot crowd them out.
    ended: [VecDeque<String>; 2],
}

pub struct Sandboxes {
    registry: Mutex<Registry>,
    /// Creates with one key take turns, and so do changes to one sandbox.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    db: Db,
    launcher: Arc<Launcher>,
    /// A sandbox that pauses at its timeout has a new one.
    pub rescheduled: Notify,
}

/// Ends the sandbox of a `run` when its command's request does.
pub struct Run {
    sandboxes: Arc<Sandboxes>,
    id: String,
    pub outcome: Option<(EndCause, String)>,
}

impl Drop for Run {
    fn drop(&mut self) {
        let (cause, reason) = self.outcome.take().unwrap_or((EndCause::Abandoned, "its client left".into()));
        self.sandboxes.end(&self.id, Ending::new(cause, reason));
    }
}

impl Registry {
    fn remove(&mut self, id: &str) -> Option<Entry> {
        let entry = self.entries.remove(id)?;
        if let Some(key) =
            entry.record.key.as_ref().filter(|key| self.keys.get(&key.name).is_some_and(|it| it == id))
        {
            self.keys.remove(&key.name);
        }
        Some(entry)
    }
}

impl Sandboxes {
    pub fn new(db: Db, launcher: Arc<Launcher>) -> Self {
        Self { registry: Mutex::default(), turns: Mutex::default(), db, launcher, rescheduled: Notify::new() }
    }

    /// A new sandbox, or one that was paused.
    pub fn insert(self: &Arc<Self>, Leased { worker, record, defaults, promise }: Leased) {
        self.track(record, Some((worker, promise)), Some(defaults.into()));
    }

    /// Gives it a record that says that it is paused, and returns its worker. `None` if it has ended meanwhile.
    pub fn put_to_sleep(self: &Arc<Self>, record: Record) -> Option<Worker> {
        let (worker, _) = self.with(&record.sandbox.id, |entry| entry.vm.take()).ok()??;
        self.track(record, None, None);
        Some(worker)
    }

    /// For a sandbox that runs.
    pub fn store(&self, record: &Record, worker: &Worker) {
        worker.note_lease(record);
        if record.purpose == Purpose::Kept {
            drop(self.db.put_sandbox(record, Vec::new()));
        }
    }

    /// For a sandbox's id, or any other subject.
    pub fn turn(&self, subject: &str) -> impl Future<Output = OwnedMutexGuard<()>> + use<> {
        let mut turns = lock(&self.turns);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(subject).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(subject.into(), Arc::downgrade(&turn));
        turn.lock_owned()
    }

    /// Whether a change to the sandbox is under way.
    pub fn is_changing(&self, id: &str) -> bool {
        lock(&self.turns).get(id).is_some_and(|turn| turn.strong_count() > 0)
    }

    pub fn find(&self, key: &Key) -> Result<Option<Sandbox>> {
        let registry = lock(&self.registry);
        let Some(Entry { record, .. }) = registry.keys.get(&key.name).and_then(|id| registry.entries.get(id))
        else {
            return Ok(None);
        };
        if record.key.as_ref() != Some(key) {
            refuse!(
                KeyInUse,
                "the idempotency key made the sandbox {} for another request",
                record.sandbox.id
            );
        }
        Ok(Some(record.sandbox.clone()))
    }

    /// Takes in a sandbox that an earlier daemon created. `Err(None)` if that one saw it end or pause.
    pub fn adopt(self: &Arc<Self>, record: Record, worker: Result<Worker, Option<Claim>>) {
        let (id, state, shape) = (record.sandbox.id.clone(), record.sandbox.state, record.shape());
        // That daemon may have died while it held the guest to save it.
        worker.iter().for_each(|worker| worker.tell(Call::Continue, Vec::new()));
        let promise = || self.launcher.capacity.hold_sandbox(shape);
        let (vm, ended) =
            worker.map_or_else(|claim| (None, Some(claim)), |worker| (Some((worker, promise())), None));
        self.track(record, vm, None);
        match ended {
            Some(Some(claim)) => self.end_holding(&id, claim.ending(), Some(claim)),
            Some(None) if state != SandboxState::Paused => self.remember(&mut lock(&self.registry), &id),
            _ => {}
        }
    }

    fn track(
        self: &Arc<Self>,
        record: Record,
        vm: Option<(Worker, Promise)>,
        defaults: Option<Arc<Defaults>>,
    ) {
        let (id, mut registry) = (record.sandbox.id.clone(), lock(&self.registry));
        if let Some((worker, _)) = &vm {
            let (sandboxes, line, id) = (self.clone(), worker.line(), id.clone());
            tokio::spawn(async move { sandboxes.end(&id, line.ended().await.clone()) });
        }
        registry.keys.extend(record.key.as_ref().map(|key| (key.name.clone(), id.clone())));
        let orphan = record.purpose == Purpose::Run && defaults.is_none() && vm.is_some();
        let store = &self.launcher.store;
        let image = record.sandbox.state.is_alive().then(|| store.image(&record.image_id));
        let pins = image
            .into_iter()
            .chain(record.saved.as_ref().map(|name| store.hold(Kind::Saved, name)))
            .collect();
        if record.sandbox.on_timeout == OnTimeout::Pause {
            self.rescheduled.notify_one();
        }
        let ports = registry.entries.get_mut(&id).and_then(|before| before.ports.take());
        registry.entries.insert(id, Entry { record, vm, pins, ports, defaults, orphan, closing: None });
    }

    /// For a sandbox that runs or is paused.
    pub fn keep_ports(&self, id: &str, ports: Ports) {
        let _ = self.with(id, |entry| entry.ports = Some(ports));
    }

    pub fn find_by_ports(&self, wanted: impl Fn(&Ports) -> bool) -> Option<String> {
        let registry = lock(&self.registry);
        registry
            .entries
            .iter()
            .find(|(_, it)| it.ports.as_ref().is_some_and(&wanted))
            .map(|(id, _)| id.clone())
    }

    /// For what each daemon finds out anew, and so need not store.
    pub fn set_warning(&self, id: &str, warning: Option<String>) {
        let _ = self.with(id, |entry| entry.record.sandbox.warning = warning);
    }

    /// `None` unless the sandbox was made for one command, and is new or has lost its client.
    pub fn claim_run(self: &Arc<Self>, id: &str, is_new: bool) -> Option<Run> {
        let mut registry = lock(&self.registry);
        let entry = registry.entries.get_mut(id).filter(|entry| entry.record.purpose == Purpose::Run)?;
        (is_new || std::mem::take(&mut entry.orphan)).then(|| Run {
            sandboxes: self.clone(),
            id: id.into(),
            outcome: None,
        })
    }

    /// Kills the commands and runs of earlier daemons whose clients have not come back.
    pub fn give_up_on_clients(self: &Arc<Self>) {
        let adopted = |entry: &Entry| {
            Some((
                entry.record.sandbox.id.clone(),
                entry.vm.as_ref().filter(|_| entry.defaults.is_none())?.0.line(),
            ))
        };
        let adopted: Vec<_> = lock(&self.registry).entries.values().filter_map(adopted).collect();
        for (id, line) in adopted {
            drop(self.claim_run(&id, false));
            let sandboxes = self.clone();
            tokio::spawn(async move {
                // Its daemon may have died before it had passed the connection on.
                let unserved = line.hello().await?.leased_at == Some(line.next_command());
                if unserved && sandboxes.with(&id, |entry| entry.record.purpose)? == Purpose::Connection {
                    sandboxes.end(&id, Ending::new(EndCause::Abandoned, "its connection was lost"));
                }
                line.call(Call::AbandonDetached, Vec::new()).await
            });
        }
    }

    /// Kills it if need be. The first end counts, and the worker's own comes first.
    pub fn end(self: &Arc<Self>, id: &str, ending: Ending) {
        self.end_holding(id, ending, None);
    }

    fn end_holding(self: &Arc<Self>, id: &str, ending: Ending, claim: Option<Claim>) {
        let mut registry = lock(&self.registry);
        let running = |entry: &&mut Entry| entry.record.sandbox.state == SandboxState::Running;
        let Some(entry) = registry.entries.get_mut(id).filter(running) else { return };
        let worker = entry.vm.take().map(|(worker, _)| worker);
        let (pins, must_seal) = (std::mem::take(&mut entry.pins), entry.record.writes_to_volumes());
        let Ending { cause, reason, console, .. } =
            worker.as_ref().and_then(|it| it.ending().cloned()).unwrap_or(ending);
        let sandbox = &mut entry.record.sandbox;
        self.launcher.events.ended(sandbox, cause, &reason);
        sandbox.state =
            if cause == EndCause::HostRestarted { SandboxState::Lost } else { SandboxState::Ended };
        (sandbox.worker_pid, sandbox.ended_at) = (None, Some(crate::timestamp(Duration::ZERO)));
        (sandbox.end_cause, sandbox.end_reason, sandbox.address) = (Some(cause), Some(reason), None);
        (entry.ports, entry.defaults, entry.orphan) = (None, None, false);

        let (sandboxes, closed) = (self.clone(), entry.closing.insert(Arc::default()).clone());
        self.remember(&mut registry, id);
        let id = id.to_owned();
        tokio::spawn(async move {
            OptionFuture::from(
                worker.as_ref().filter(|_| must_seal).map(|worker| sandboxes.seal(&id, worker)),
            )
            .await;
            let console = match worker.as_ref().filter(|worker| worker.ending().is_none()) {
                Some(worker) => sandboxes.launcher.in_probe_time(worker.console()).await.unwrap_or_default(),
                None => console,
            };
            worker.iter().for_each(|worker| worker.kill("it has ended"));
            let stored = sandboxes.with(&id, |entry| {
                let tail = String::from_utf8_lossy(&console[console.len().saturating_sub(CONSOLE_TAIL)..]);
                (entry.record.sandbox.console_tail, entry.closing) = (Some(tail.into()), None);
                sandboxes.db.put_sandbox(&entry.record, console)
            });
            let _ = closed.set(());
            // Until then, the worker's files are all that could tell the next daemon.
            OptionFuture::from(stored.ok()).await;
            drop((worker, claim, pins));
        });
    }

    /// Has a guest that is about to be killed write out its volumes.
    async fn seal(&self, id: &str, line: &Line) {
        if line.ending().is_none()
            && let Err(error) =
                self.launcher.in_time("writing out its volumes", line.call(Call::Seal, Vec::new())).await
        {
            tracing::warn!(id, "the last writes of {id} to its volumes may be lost: {error:#}");
        }
    }

    /// Adds an ended sandbox to the history, and forgets those that it crowds out.
    fn remember(&self, registry: &mut Registry, id: &str) {
        let list = usize::from(registry.entries[id].record.purpose == Purpose::Kept);
        let limit = self.launcher.settings.now().config.history.into();
        registry.ended[list].push_back(id.into());
        while registry.ended[list].len() > limit
            && let Some(oldest) = registry.ended[list].pop_front()
        {
            registry.remove(&oldest);
            self.db.delete_sandbox(oldest);
        }
    }

    fn with<T>(&self, id: &str, action: impl FnOnce(&mut Entry) -> T) -> Result<T> {
        let Some(value) = lock(&self.registry).entries.get_mut(id).map(action) else {
            return Err(unknown(id));
        };
        Ok(value)
    }

    pub fn get(&self, id: &str) -> Result<Sandbox> {
        self.with(id, |entry| entry.record.sandbox.clone())
    }

    pub fn record(&self, id: &str) -> Result<Record> {
        self.with(id, |entry| entry.record.clone())
    }

    pub fn is_public(&self, id: &str) -> bool {
        self.with(id, |entry| entry.record.is_public).unwrap_or(false)
    }

    pub fn look<T>(&self, id: &str, question: impl FnOnce(&Sandbox) -> T) -> Result<T> {
        self.with(id, |entry| question(&entry.record.sandbox))
    }

    pub fn each(&self, visit: impl FnMut(&Sandbox)) {
        lock(&self.registry).entries.values().map(|entry| &entry.record.sandbox).for_each(visit);
    }

    /// Each file that a sandbox keeps from being removed, after that sandbox's id.
    pub fn pinned(&self) -> Vec<(String, PathBuf)> {
        let registry = lock(&self.registry);
        let pins =
            registry.entries.iter().flat_map(|(id, entry)| entry.pins.iter().map(move |pin| (id, pin)));
        pins.map(|(id, pin)| (id.clone(), pin.path.clone())).collect()
    }

    /// Changes the record of a sandbox that runs or is paused, and waits until it is stored.
    pub async fn update(&self, id: &str, change: impl FnOnce(&mut Record)) -> Result<Sandbox> {
        let is_paused = self.look(id, |it| it.state == SandboxState::Paused)?;
        let console = if is_paused { self.db.console(id.into()).await? } else { Vec::new() };
        self.with(id, |Entry { record, vm, .. }| {
            change(record);
            match vm {
                Some((worker, _)) => self.store(record, worker),
                None if is_paused => drop(self.db.put_sandbox(record, console)),
                None => {}
            }
        })?;
        self.rescheduled.notify_one();
        self.db.flush().await;
        self.get(id)
    }

    /// If it has just ended, this waits for its console.
    pub async fn inspect(&self, id: &str) -> Result<Sandbox> {
        if let Some(closed) = self.with(id, |entry| entry.closing.clone())? {
            closed.wait().await;
        }
        self.get(id)
    }

    /// Waits until the consoles of those that have just ended are on their way to the database.
    pub async fn settle(&self) {
        let closing: Vec<_> =
            lock(&self.registry).entries.values().filter_map(|entry| entry.closing.clone()).collect();
        for closed in closing {
            closed.wait().await;
        }
    }

    /// Oldest first.
    pub fn list(&self, wanted: impl Fn(&Sandbox) -> bool) -> Vec<Sandbox> {
        let registry = lock(&self.registry);
        let mut all: Vec<_> = registry
            .entries
            .values()
            .map(|entry| &entry.record.sandbox)
            .filter(|it| wanted(it))
            .cloned()
            .collect();
        all.sort_by(|a, b| (&a.created_at, &a.id).cmp(&(&b.created_at, &b.id)));
        all
    }

    pub fn line(&self, id: &str) -> Result<Line> {
        self.with(id, |Entry { vm, record, .. }| match (vm, &record.sandbox.end_reason) {
            (Some((worker, _)), _) => Ok(worker.line()),
            (None, Some(reason)) => refuse!(GuestFailed, "the sandbox {id} has ended: {reason}"),
            (None, None) => refuse!(Paused, "the sandbox {id} is paused; `brood resume {id}` resumes it"),
        })?
    }

    pub async fn defaults(&self, id: &str) -> Result<Arc<Defaults>> {
        if let Some(defaults) = self.with(id, |entry| entry.defaults.clone())? {
            return Ok(defaults);
        }
        match Label::of(self.launcher.in_time("reaching the worker", self.line(id)?.hello()).await?) {
            Some(Label::Lease(_, defaults)) => Ok(defaults.into()),
            _ => anyhow::bail!("the worker of {id} holds no lease"),
        }
    }

    pub async fn console(&self, id: &str) -> Result<Vec<u8>> {
        let tail = self.inspect(id).await?.console_tail;
        match self.line(id) {
            Ok(line) => self.launcher.in_time("reaching the worker", line.console()).await,
            // On a full disk it has no row yet.
            Err(_) => self.db.console(id.into()).await.or_else(|error| tail.map(Vec::from).ok_or(error)),
        }
    }

    /// Works in any state. By the time that it returns, no later daemon can adopt the VM.
    pub async fn remove(&self, id: &str) -> Result<()> {
        // A resume has a worker that is not in the registry yet.
        let is_paused = self.look(id, |it| it.state == SandboxState::Paused)?;
        let _turn = OptionFuture::from(is_paused.then(|| self.turn(id))).await;
        if let Some(line) = self
            .line(id)
            .ok()
            .filter(|_| self.with(id, |it| it.record.writes_to_volumes()).is_ok_and(|it| it))
        {
            self.seal(id, &line).await;
        }
        // One that has just ended may still be writing out its volumes.
        let sandbox = self.inspect(id).await?;
        if sandbox.state.is_alive() {
            self.launcher.events.ended(&sandbox, EndCause::Deleted, "it was deleted");
        } else {
            lock(&self.registry).ended.iter_mut().for_each(|list| list.retain(|other| other != id));
        }
        // Its files outlast its row.
        let _pins = lock(&self.registry).remove(id).map(|entry| entry.pins);
        self.db.delete_sandbox(id.into());
        self.db.flush().await;
        Ok(())
    }
}

pub fn unknown(id: &str) -> anyhow::Error {
    coded(ErrorCode::NotFound, format!("there is no sandbox {id:?}; `brood ls -a` lists them"))
}
