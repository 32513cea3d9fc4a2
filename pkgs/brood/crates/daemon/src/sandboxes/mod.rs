//! The sandboxes that run or are paused, and the latest of those that have ended.

mod ending;
mod history;

pub use ending::Run;

use crate::capacity::Promise;
use crate::db::Db;
use crate::defaults::Defaults;
use crate::error::{coded, refuse};
use crate::kept::{Thing, sandbox_subject};
use crate::label::{Key, Label, Purpose, Record};
use crate::ladder::Leased;
use crate::launcher::Launcher;
use crate::lock;
use crate::published::Ports;
use crate::store::{Artifact, Kind};
use crate::worker::{Claim, Ending, Line, Visit, Worker};
use anyhow::Result;
use brood_api::{EndCause, ErrorCode, OnTimeout, Sandbox, SandboxState};
use brood_wire::worker::Call;
use history::History;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use tokio::sync::{Notify, OwnedMutexGuard, SetOnce};

struct Entry {
    record: Record,
    /// While it runs.
    vm: Option<(Worker, Promise)>,
    /// Its root disk and the files of its last pause, until it has ended.
    pins: Vec<Arc<Artifact>>,
    /// Until it has ended.
    ports: Option<Ports>,
    /// `None` in an adopted sandbox, whose worker's label has them.
    defaults: Option<Arc<Defaults>>,
    /// A `run` of an earlier daemon, whose client has yet to come back.
    orphan: bool,
    /// After its VM has ended, until all that follows from that is done.
    closing: Option<Arc<SetOnce<()>>>,
    visit: Visit,
}

#[derive(Default)]
struct Registry {
    entries: HashMap<String, Entry>,
    /// Each idempotency key's sandbox.
    keys: HashMap<String, String>,
    ended: History,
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

impl Entry {
    fn pauses_at_timeout(&self) -> bool {
        self.vm.is_some()
            && self.record.sandbox.on_timeout == OnTimeout::Pause
            && self.record.deadline.is_some()
    }

    fn time_to_pause(&self) -> Option<Duration> {
        let time_left = self.record.time_left().filter(|_| self.pauses_at_timeout())?;
        let is_in_use = self.record.sandbox.wake && Arc::strong_count(&self.visit) > 1;
        (!(time_left.is_zero() && is_in_use)).then_some(time_left)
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
    pub fn adopt(self: &Arc<Self>, mut record: Record, worker: Result<Worker, Option<Claim>>) {
        let id = record.sandbox.id.clone();
        let state = record.sandbox.state;
        record.find_deadline();
        match worker {
            Ok(worker) => {
                // That daemon may have died while it held the guest to save it.
                worker.tell(Call::Continue, Vec::new());
                let promise = self.launcher.capacity.hold_sandbox(record.shape(), record.purpose);
                self.track(record, Some((worker, promise)), None);
            }
            Err(Some(claim)) => {
                self.track(record, None, None);
                self.end_holding(&id, claim.ending(), Some(claim));
            }
            Err(None) if state == SandboxState::Paused => self.track(record, None, None),
            Err(None) => self.adopt_ended(record),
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
            self.launcher.workers.net.set_owner_soon(&id, record.sandbox.owner.as_deref());
            let (sandboxes, line, id) = (self.clone(), worker.line(), id.clone());
            tokio::spawn(async move { sandboxes.end(&id, line.ended().await.clone()) });
        }
        registry.keys.extend(record.key.as_ref().map(|key| (key.name.clone(), id.clone())));
        let orphan = record.purpose == Purpose::Run && defaults.is_none() && vm.is_some();
        let pins = self.pins_of(&record);
        if record.sandbox.on_timeout == OnTimeout::Pause {
            self.rescheduled.notify_one();
        }
        let before = registry.entries.remove(&id);
        let (ports, visit) = before.map(|it| (it.ports, it.visit)).unwrap_or_default();
        registry
            .entries
            .insert(id, Entry { record, vm, pins, ports, defaults, orphan, closing: None, visit });
    }

    fn pins_of(&self, record: &Record) -> Vec<Arc<Artifact>> {
        if !record.sandbox.state.is_alive() {
            return Vec::new();
        }
        let Launcher { store, keeper, .. } = &*self.launcher;
        let last_pause = || Some(keeper.current(&sandbox_subject(&record.sandbox.id))?.name);
        let saved = record.saved.clone().or_else(last_pause).map(|name| store.hold(Kind::Saved, &name));
        [store.image(&record.image_id)].into_iter().chain(saved).collect()
    }

    /// Makes the sandbox's entry in [`crate::kept`] follow its record, which is stored.
    pub async fn keep(&self, id: &str) -> Result<()> {
        let keeper = &self.launcher.keeper;
        let subject = sandbox_subject(id);
        let _turn = self.turn(&subject).await;
        let Some(record) = self.record(id).ok().filter(|it| it.sandbox.state.is_alive()) else {
            keeper.forget(&subject);
            return Ok(());
        };
        let paused = match (&record.saved, keeper.current(&subject)) {
            (Some(_), _) => record,
            (None, Some(last)) => record.paused(last.name, last.paused_at).interrupted("its VM is lost"),
            (None, None) => return Ok(()),
        };
        keeper.keep(Thing::Sandbox(paused.into())).await
    }

    /// Where the row alone is enough for now. The next resume, backup or daemon tries again.
    pub async fn try_to_keep(&self, id: &str) {
        if let Err(error) = self.keep(id).await {
            tracing::warn!(id, "{error:#}");
        }
    }

    /// For a request that is about to work in the guest.
    pub fn visit(&self, id: &str) -> Result<Visit> {
        self.with(id, |entry| entry.visit.clone())
    }

    /// Each running sandbox that pauses at its timeout, with its [`Self::time_to_pause`].
    pub fn times_to_pause(&self) -> Vec<(String, Option<Duration>)> {
        let registry = lock(&self.registry);
        let pausing = registry.entries.iter().filter(|(_, entry)| entry.pauses_at_timeout());
        pausing.map(|(id, entry)| (id.clone(), entry.time_to_pause())).collect()
    }

    /// A sandbox that wakes on use has none for as long as it is late and in use.
    pub fn time_to_pause(&self, id: &str) -> Option<Duration> {
        self.with(id, |entry| entry.time_to_pause()).ok()?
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

    /// The root disks of a key's sandboxes that run or are paused.
    pub fn roots_of(&self, owner: &str) -> Vec<String> {
        let registry = lock(&self.registry);
        let records = registry.entries.values().map(|entry| &entry.record);
        let own =
            records.filter(|it| it.sandbox.state.is_alive() && it.sandbox.owner.as_deref() == Some(owner));
        own.map(|it| it.image_id.clone()).collect()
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
        let committed = self.with(id, |Entry { record, vm, .. }| {
            change(record);
            match vm {
                Some((worker, _)) => self.store(record, worker),
                None if is_paused => return Some(self.db.commit_sandbox(record, console)),
                None => {}
            }
            None
        })?;
        self.rescheduled.notify_one();
        match committed {
            // No worker holds the change for it.
            Some(committed) => committed.await?,
            None => self.db.flush().await,
        }
        self.try_to_keep(id).await;
        self.get(id)
    }

    /// If its VM has just ended, this waits until that is dealt with.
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
            (None, None) => {
                record.check_uninterrupted()?;
                refuse!(Paused, "the sandbox {id} is paused; `brood resume {id}` resumes it")
            }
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
}

pub fn unknown(id: &str) -> anyhow::Error {
    coded(ErrorCode::NotFound, format!("there is no sandbox {id:?}; `brood ls -a` lists them"))
}
