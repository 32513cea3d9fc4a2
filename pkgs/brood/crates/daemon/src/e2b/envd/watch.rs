//! Watching a folder: as a stream, or through a watcher that its client polls.

use super::connect::{self, Message};
use super::filesystem::is_folder;
use super::messages::connect::Empty;
use super::messages::watch::{Change, ChangeKind, NamedWatcher, PolledChanges, Watch, WatchEvent};
use super::visit::{Visit, from_home};
use crate::e2b::errors::unsupported;
use crate::http::Answer;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::{Extension, Json};
use brood_core::support::{lock, random_hex};
use brood_core::{Error, Result, refuse};
use brood_wire::task::{FileChange, FileEvent, Task};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};
use tokio::task::AbortHandle;

const MAX_WATCHERS: usize = 32;
/// A watcher stops when the changes that wait in it pass this size. Each costs its name and [`EVENT_BYTES`].
const MAX_WAITING_BYTES: usize = 1 << 20;
const EVENT_BYTES: usize = 64;

const UNKNOWN: &str = "there is no such watcher; a pause, or a restart of the host's daemon, ends them all";

/// Starts a watch, and returns only once no change can be missed.
async fn watch_folder(
    visit: &Visit,
    Watch { path, recursive, include_entry, allow_network_mounts }: Watch,
) -> Result<BoxStream<'static, Result<Change>>> {
    if include_entry || allow_network_mounts {
        return Err(unsupported("`includeEntry` or `allowNetworkMounts`"));
    }
    let folder = visit.examine(&path).await?;
    if !is_folder(&folder) {
        refuse!(BadRequest, "{path:?} is not a folder");
    }
    let watching = visit.start(Task::Watch { path: from_home(&path)?, recursive }).await?.opened().await?;
    let changes = stream::try_unfold((watching, folder.path), async |(mut watching, folder)| {
        while let Some(FileEvent { kind, path }) = watching.next_record(&mut 0).await? {
            let kind = match kind {
                FileChange::Watching => continue,
                FileChange::Created => ChangeKind::Create,
                FileChange::Written => ChangeKind::Write,
                FileChange::Attributes => ChangeKind::Chmod,
                FileChange::Moved => ChangeKind::Rename,
                FileChange::Removed => ChangeKind::Remove,
                FileChange::Overflow => {
                    refuse!(GuestFailed, "changes came faster than they were read, and some are lost")
                }
            };
            let name = Path::new(&path).strip_prefix(&folder).ok().and_then(Path::to_str);
            let name = name.filter(|name| !name.is_empty()).unwrap_or(".").into();
            return Ok(Some((Change { name, kind }, (watching, folder))));
        }
        Ok(None)
    });
    Ok(changes.boxed())
}

pub async fn stream(
    visit: Extension<Visit>,
    headers: HeaderMap,
    Message(watch): Message<Watch>,
) -> Answer<Response> {
    let changes = watch_folder(&visit, watch).await?;
    let stream_visit = visit.0.clone();
    let events = changes.map_ok(WatchEvent::Filesystem).map_err(move |error| stream_visit.fault(&error));
    let messages = stream::iter([Ok(WatchEvent::Start {})]).chain(events);
    Ok(connect::answer(&visit, &headers, messages, || WatchEvent::Keepalive {}))
}

/// Keeps the changes of one watch until its client polls.
struct Watcher {
    waiting: Vec<Change>,
    bytes: usize,
    failure: Option<Error>,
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
    async fn collect(&self, name: &WatcherName, mut changes: BoxStream<'static, Result<Change>>) {
        while let Some(change) = changes.next().await {
            let goes_on = lock(&self.0).get_mut(name).is_some_and(|watcher| watcher.note(change));
            if !goes_on {
                break;
            }
        }
    }
}

pub async fn create(
    State(watchers): State<Arc<Watchers>>,
    visit: Extension<Visit>,
    Message(watch): Message<Watch>,
) -> Answer<Json<NamedWatcher>> {
    let changes = watch_folder(&visit, watch).await?;
    let worker = visit.core.sandbox(&visit.id)?.worker()?;
    let mut by_name = lock(&watchers.0);
    let first_name = WatcherName::new(&visit, String::new());
    let of_sandbox = by_name.range(first_name..).take_while(|(name, _)| name.sandbox == visit.id);
    if of_sandbox.count() >= MAX_WATCHERS {
        refuse!(AtCapacity, "the sandbox has its limit of {MAX_WATCHERS} watchers; stop one");
    }
    let name = WatcherName::new(&visit, random_hex::<8>());
    let collecting = {
        let watchers = watchers.clone();
        let name = name.clone();
        async move {
            watchers.collect(&name, changes).await;
            // A watcher that has stopped stays for as long as the worker, so that its client can learn why.
            worker.ended().await;
            lock(&watchers.0).remove(&name);
        }
    };
    let collector = tokio::spawn(collecting).abort_handle();
    by_name.insert(name.clone(), Watcher { waiting: Vec::new(), bytes: 0, failure: None, collector });
    Ok(Json(NamedWatcher { watcher_id: name.id }))
}

/// A failure is reported only after the changes that preceded it have been polled.
pub async fn poll(
    State(watchers): State<Arc<Watchers>>,
    visit: Extension<Visit>,
    Message(request): Message<NamedWatcher>,
) -> Answer<Json<PolledChanges>> {
    let name = WatcherName::new(&visit, request.watcher_id);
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
