//! Watchers, which keep the changes of a watch until their client polls.

use super::connect::Message;
use super::messages::connect::Empty;
use super::messages::watch::{Change, NamedWatcher, PolledChanges, Watch};
use super::metadata;
use super::visit::Visit;
use super::watch::{Report, Watching};
use crate::http::Answer;
use axum::extract::State;
use axum::{Extension, Json};
use brood_core::support::{lock, random_hex};
use brood_core::{Error, Result, refuse};
use futures_util::StreamExt;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;

const MAX_WATCHERS: usize = 32;
/// A watcher stops when the changes that wait in it pass this size. Each costs its text and [`EVENT_BYTES`].
const MAX_WAITING_BYTES: usize = 1 << 20;
const EVENT_BYTES: usize = 64;

const UNKNOWN: &str = "there is no such watcher; a pause, or a restart of the host's daemon, ends them all";

/// A poll that waits. Dropping this lets it go on.
type WaitingPoll = oneshot::Sender<()>;

/// Keeps the changes of one watch until its client polls.
struct Watcher {
    waiting: Vec<Change>,
    bytes: usize,
    failure: Option<Error>,
    polls: mpsc::Sender<WaitingPoll>,
    collector: AbortHandle,
}

impl Watcher {
    /// Keeps a change or a failure for the next poll, and says whether the watch goes on.
    fn note(&mut self, change: Result<Change>) -> bool {
        if let Err(error) = change.and_then(|change| self.keep(change)) {
            self.failure = Some(error);
        }
        self.failure.is_none()
    }

    fn keep(&mut self, change: Change) -> Result<()> {
        self.bytes += change.name.len() + EVENT_BYTES;
        if let Some(entry) = &change.entry {
            self.bytes += serde_json::to_vec(entry)?.len() + metadata::overhead(&entry.metadata);
        }
        if self.bytes > MAX_WAITING_BYTES {
            refuse!(
                GuestFailed,
                "the watcher has stopped, because {MAX_WAITING_BYTES} bytes of events waited in it"
            );
        }
        self.waiting.push(change);
        Ok(())
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.collector.abort();
    }
}

/// The sandbox comes first, so that its watchers lie together in the map.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct WatcherName {
    sandbox: String,
    id: String,
}

impl WatcherName {
    fn new(visit: &Visit, id: String) -> Self {
        Self { sandbox: visit.id.clone(), id }
    }
}

#[derive(Default)]
pub struct Watchers(Mutex<BTreeMap<WatcherName, Watcher>>);

impl Watchers {
    /// Hands changes to a watcher until it fails or is removed.
    async fn collect(
        &self,
        name: &WatcherName,
        mut watching: Watching,
        mut polls: mpsc::Receiver<WaitingPoll>,
    ) {
        let mut poll = None;
        loop {
            tokio::select! {
                Some(next) = polls.recv(), if poll.is_none() => {
                    let was_asked = watching.ask_to_catch_up().await;
                    poll = was_asked.then_some(next);
                }
                report = watching.reports.next() => {
                    let change = match report {
                        None => return,
                        Some(Ok(Report::CaughtUp)) => {
                            poll = None;
                            continue;
                        }
                        Some(Ok(Report::Change(change))) => Ok(change),
                        Some(Err(error)) => Err(error),
                    };
                    if !self.hand_over(name, change) {
                        return;
                    }
                }
            }
        }
    }

    /// Gives a watcher a change or a failure, and says whether the watch goes on.
    fn hand_over(&self, name: &WatcherName, change: Result<Change>) -> bool {
        match lock(&self.0).get_mut(name) {
            Some(watcher) => watcher.note(change),
            None => false,
        }
    }

    /// Waits until the watcher has every change made so far. Clients write a file, poll at once, and expect its events.
    async fn catch_up(&self, name: &WatcherName) {
        let Some(polls) = lock(&self.0).get(name).map(|watcher| watcher.polls.clone()) else { return };
        let (poll, dropped) = oneshot::channel();
        if polls.send(poll).await.is_ok() {
            let _ = dropped.await;
        }
    }
}

pub async fn create(
    State(watchers): State<Arc<Watchers>>,
    visit: Extension<Visit>,
    Message(watch): Message<Watch>,
) -> Answer<Json<NamedWatcher>> {
    let watching = Watching::begin(&visit, watch).await?;
    let worker = visit.core.sandbox(&visit.id)?.worker()?;
    let mut by_name = lock(&watchers.0);
    let first_name = WatcherName::new(&visit, String::new());
    let of_sandbox = by_name.range(first_name..).take_while(|(name, _)| name.sandbox == visit.id);
    if of_sandbox.count() >= MAX_WATCHERS {
        refuse!(AtCapacity, "the sandbox has its limit of {MAX_WATCHERS} watchers; stop one");
    }
    let name = WatcherName::new(&visit, random_hex::<8>());
    let (polls, waiting_polls) = mpsc::channel(1);
    let collecting = {
        let watchers = watchers.clone();
        let name = name.clone();
        async move {
            watchers.collect(&name, watching, waiting_polls).await;
            // A watcher that has stopped stays for as long as the worker, so that its client can learn why.
            worker.ended().await;
            lock(&watchers.0).remove(&name);
        }
    };
    let collector = tokio::spawn(collecting).abort_handle();
    by_name.insert(name.clone(), Watcher { waiting: Vec::new(), bytes: 0, failure: None, polls, collector });
    Ok(Json(NamedWatcher { watcher_id: name.id }))
}

/// A failure is reported only after the changes that preceded it have been polled.
pub async fn poll(
    State(watchers): State<Arc<Watchers>>,
    visit: Extension<Visit>,
    Message(request): Message<NamedWatcher>,
) -> Answer<Json<PolledChanges>> {
    let name = WatcherName::new(&visit, request.watcher_id);
    watchers.catch_up(&name).await;
    match lock(&watchers.0).get_mut(&name) {
        None => refuse!(NotFound, "{UNKNOWN}"),
        Some(Watcher { waiting, failure: Some(failure), .. }) if waiting.is_empty() => {
            Err(failure.clone().into())
        }
        Some(watcher) => {
            watcher.bytes = 0;
            Ok(Json(PolledChanges { events: std::mem::take(&mut watcher.waiting) }))
        }
    }
}

pub async fn remove(
    State(watchers): State<Arc<Watchers>>,
    visit: Extension<Visit>,
    Message(request): Message<NamedWatcher>,
) -> Answer<Json<Empty>> {
    let name = WatcherName::new(&visit, request.watcher_id);
    match lock(&watchers.0).remove(&name) {
        None => refuse!(NotFound, "{UNKNOWN}"),
        Some(_) => Ok(Json(Empty {})),
    }
}
