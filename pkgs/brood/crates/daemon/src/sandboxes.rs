//! The leased sandboxes, and the latest of those that have ended.

use crate::capacity::Promise;
use crate::db::Db;
use crate::defaults::Defaults;
use crate::error::{bad_request, refuse};
use crate::label::{Key, Label, Purpose, Record};
use crate::ladder::{self, Afterwards, Leased, Order};
use crate::launcher::Launcher;
use crate::lock;
use crate::pools::Pools;
use crate::worker::{Claim, Ending, Line, Worker};
use anyhow::Result;
use brood_proto::api::{EndCause, Sandbox, SandboxState};
use brood_proto::limits;
use brood_proto::worker::Call;
use brood_proto::zygote::Shape;
use futures_util::future::OptionFuture;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use tokio::sync::SetOnce;

const CONSOLE_TAIL: usize = 2 << 10;

struct Entry {
    record: Record,
    /// `None` once it has ended.
    vm: Option<(Worker, Promise)>,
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
    /// Creates with one key take turns.
    turns: Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>,
    db: Db,
    launcher: Arc<Launcher>,
    pools: Arc<Pools>,
}

pub enum Created {
    New(Sandbox, Afterwards),
    /// An earlier request had the same key.
    Before(Sandbox),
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
    pub fn new(db: Db, launcher: Arc<Launcher>, pools: Arc<Pools>) -> Self {
        Self { registry: Mutex::default(), turns: Mutex::default(), db, launcher, pools }
    }

    pub async fn create(self: &Arc<Self>, order: Order) -> Result<Created> {
        let turn = order.key.as_ref().map(|key| self.turn(key));
        let _turn = OptionFuture::from(turn.as_ref().map(|turn| turn.lock())).await;
        if let Some(before) = order.key.as_ref().map(|key| self.find(key)).transpose()?.flatten() {
            return Ok(Created::Before(before));
        }
        let (Leased { worker, record, defaults, promise }, afterwards) =
            ladder::lease(&self.launcher, &self.pools, &order).await?;
        let sandbox = record.sandbox.clone();
        self.store(&record, &worker);
        self.track(record, Some((worker, promise)), Some(defaults.into()));
        self.launcher.events.created(&sandbox);
        Ok(Created::New(sandbox, afterwards))
    }

    /// For a sandbox that runs.
    pub fn store(&self, record: &Record, worker: &Worker) {
        worker.note_lease(record);
        if record.purpose == Purpose::Kept {
            drop(self.db.put_sandbox(record, Vec::new()));
        }
    }

    fn turn(&self, key: &Key) -> Arc<tokio::sync::Mutex<()>> {
        let mut turns = lock(&self.turns);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let turn = turns.get(&key.name).and_then(Weak::upgrade).unwrap_or_default();
        turns.insert(key.name.clone(), Arc::downgrade(&turn));
        turn
    }

    fn find(&self, key: &Key) -> Result<Option<Sandbox>> {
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

    /// Takes in a sandbox that an earlier daemon created. `Err(None)` if that one saw it end.
    pub fn adopt(self: &Arc<Self>, record: Record, worker: Result<Worker, Option<Claim>>) {
        let Sandbox { id, vcpus, memory_mib, .. } = record.sandbox.clone();
        let promise = || self.launcher.capacity.hold_sandbox(Shape { vcpus, memory_mib });
        let (vm, ended) =
            worker.map_or_else(|claim| (None, Some(claim)), |worker| (Some((worker, promise())), None));
        self.track(record, vm, None);
        match ended {
            Some(Some(claim)) => self.end_holding(&id, claim.ending(), Some(claim)),
            Some(None) => self.remember(&mut lock(&self.registry), &id),
            None => {}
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
        registry.entries.insert(id, Entry { record, vm, defaults, orphan, closing: None });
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
        let Ending { cause, reason, console } =
            worker.as_ref().and_then(|it| it.ending().cloned()).unwrap_or(ending);
        let sandbox = &mut entry.record.sandbox;
        self.launcher.events.ended(sandbox, cause, &reason);
        sandbox.state =
            if cause == EndCause::HostRestarted { SandboxState::Lost } else { SandboxState::Ended };
        (sandbox.worker_pid, sandbox.ended_at) = (None, Some(crate::timestamp(Duration::ZERO)));
        (sandbox.end_cause, sandbox.end_reason) = (Some(cause), Some(reason));
        (entry.defaults, entry.orphan) = (None, false);

        let (sandboxes, closed) = (self.clone(), entry.closing.insert(Arc::default()).clone());
        self.remember(&mut registry, id);
        let id = id.to_owned();
        tokio::spawn(async move {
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
            drop((worker, claim));
        });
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
            refuse!(NotFound, "there is no sandbox {id:?}; `brood ls -a` lists them");
        };
        Ok(value)
    }

    pub fn get(&self, id: &str) -> Result<Sandbox> {
        self.with(id, |entry| entry.record.sandbox.clone())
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
        let line = |entry: &mut Entry| {
            entry
                .vm
                .as_ref()
                .map(|(worker, _)| worker.line())
                .ok_or_else(|| entry.record.sandbox.end_reason.clone())
        };
        match self.with(id, line)? {
            Ok(line) => Ok(line),
            Err(reason) => refuse!(GuestFailed, "the sandbox {id} has ended: {}", reason.unwrap_or_default()),
        }
    }

    pub async fn defaults(&self, id: &str) -> Result<Arc<Defaults>> {
        if let Some(defaults) = self.with(id, |entry| entry.defaults.clone())? {
            return Ok(defaults);
        }
        match Label::of(self.launcher.in_time("reaching the worker", self.line(id)?.hello()).await?) {
            Some(Label::Lease(_, defaults)) => Ok(Arc::new(defaults)),
            _ => anyhow::bail!("the worker of {id} holds no lease"),
        }
    }

    pub async fn set_timeout(&self, id: &str, ms: u64) -> Result<Sandbox> {
        limits::timeout(ms).map_err(bad_request)?;
        let (defaults, timeout) = (self.defaults(id).await?, Duration::from_millis(ms));
        let (mut record, expires_at) =
            (self.with(id, |entry| entry.record.clone())?, Some(crate::timestamp(timeout)));
        record.sandbox.expires_at = expires_at.clone();
        let label = Label::Lease(record.into(), (*defaults).clone()).encode();
        self.launcher
            .in_time("reaching the worker", self.line(id)?.call(Call::Extend { label, timeout }, Vec::new()))
            .await?;
        self.with(id, |Entry { record, vm, .. }| {
            record.sandbox.expires_at = expires_at;
            vm.iter().for_each(|(worker, _)| self.store(record, worker));
        })?;
        self.db.flush().await;
        self.get(id)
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
        let sandbox = self.get(id)?;
        if sandbox.state == SandboxState::Running {
            self.launcher.events.ended(&sandbox, EndCause::Deleted, "it was deleted");
        } else {
            lock(&self.registry).ended.iter_mut().for_each(|list| list.retain(|other| other != id));
        }
        lock(&self.registry).remove(id);
        self.db.delete_sandbox(id.into());
        self.db.flush().await;
        Ok(())
    }
}
