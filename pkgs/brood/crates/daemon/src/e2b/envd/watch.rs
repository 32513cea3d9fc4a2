//! Watching a folder: as a stream, or through a watcher that its client polls.

use super::connect::{self, Message};
use super::filesystem::is_folder;
use super::{Visit, from_home};
use crate::api::Answer;
use crate::e2b::unsupported;
use crate::error::{flatten, refuse};
use crate::lock;
use anyhow::Result;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::{Extension, Json};
use brood_api::Error;
use brood_wire::task::{FileChange, FileEvent, Task};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;
use tokio::task::AbortHandle;

const MAX_WATCHERS: usize = 32;
/// For the events that wait in one watcher. Each costs its name and [`EVENT_BYTES`].
const MAX_WAITING_BYTES: usize = 1 << 20;
const EVENT_BYTES: usize = 64;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Watch {
    path: String,
    recursive: bool,
    include_entry: bool,
    allow_network_mounts: bool,
}

#[derive(Serialize)]
struct Event {
    /// Relative to the folder.
    name: String,
    r#type: &'static str,
}

/// Returns once no change can be missed.
async fn events(
    visit: &Visit,
    Watch { path, recursive, include_entry, allow_network_mounts }: Watch,
) -> Result<BoxStream<'static, Result<Event>>> {
    if include_entry || allow_network_mounts {
        return Err(unsupported("`includeEntry` or `allowNetworkMounts`"));
    }
    let folder = visit.examine(&path).await?;
    if !is_folder(&folder) {
        refuse!(BadRequest, "{path:?} is not a folder");
    }
    let job = visit.start(Task::Watch { path: from_home(&path)?, recursive }).await?.opened().await?;
    let events = stream::try_unfold((job, folder.path), async |(mut job, folder)| {
        while let Some(FileEvent { kind, path }) = job.next_record(&mut 0).await? {
            let r#type = match kind {
                FileChange::Watching => continue,
                FileChange::Created => "EVENT_TYPE_CREATE",
                FileChange::Written => "EVENT_TYPE_WRITE",
                FileChange::Attributes => "EVENT_TYPE_CHMOD",
                FileChange::Moved => "EVENT_TYPE_RENAME",
                FileChange::Removed => "EVENT_TYPE_REMOVE",
                FileChange::Overflow => {
                    refuse!(GuestFailed, "changes came faster than they were read, and some are lost")
                }
            };
            let name = Path::new(&path).strip_prefix(&folder).ok().and_then(Path::to_str);
            let name = name.filter(|name| !name.is_empty()).unwrap_or(".").into();
            return Ok(Some((Event { name, r#type }, (job, folder))));
        }
        Ok(None)
    });
    Ok(events.boxed())
}

pub async fn stream(
    visit: Extension<Visit>,
    headers: HeaderMap,
    Message(watch): Message<Watch>,
) -> Answer<Response> {
    let theirs = visit.0.clone();
    let changes = events(&visit, watch).await?.map_ok(|event| json!({"filesystem": event}));
    let messages =
        stream::iter([Ok(json!({"start": {}}))]).chain(changes.map_err(move |it| theirs.fault(&it)));
    Ok(connect::answer(&visit, &headers, messages, json!({"keepalive": {}})))
}

struct Watcher {
    waiting: Vec<Event>,
    bytes: usize,
    failure: Option<Error>,
    task: AbortHandle,
}

impl Drop for Watcher {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// By their sandbox's id and their own.
#[derive(Default)]
pub struct Watchers(Mutex<BTreeMap<(String, String), Watcher>>);

pub async fn create(visit: Extension<Visit>, Message(watch): Message<Watch>) -> Answer<Json<Value>> {
    let (mut events, line) = (events(&visit, watch).await?, visit.daemon.sandboxes.line(&visit.id)?);
    let (key, daemon) = ((visit.id.clone(), crate::random_hex::<8>()), visit.daemon.clone());
    let mut watchers = lock(&visit.daemon.e2b.watchers.0);
    let of_sandbox =
        watchers.range((visit.id.clone(), String::new())..).take_while(|((id, _), _)| *id == visit.id);
    if of_sandbox.count() >= MAX_WATCHERS {
        refuse!(AtCapacity, "the sandbox has its limit of {MAX_WATCHERS} watchers; stop one");
    }
    let own = key.clone();
    let collect = async move {
        let watchers = &daemon.e2b.watchers.0;
        while let Some(event) = events.next().await
            && lock(watchers).get_mut(&own).is_some_and(|watcher| watcher.take(event))
        {}
        drop(events);
        line.ended().await;
        lock(watchers).remove(&own);
    };
    let task = tokio::spawn(collect).abort_handle();
    watchers.insert(key.clone(), Watcher { waiting: Vec::new(), bytes: 0, failure: None, task });
    Ok(Json(json!({"watcherId": key.1})))
}

impl Watcher {
    /// Says whether it goes on.
    fn take(&mut self, event: Result<Event>) -> bool {
        let kept = event.and_then(|event| {
            self.bytes += event.name.len() + EVENT_BYTES;
            if self.bytes > MAX_WAITING_BYTES {
                refuse!(
                    GuestFailed,
                    "the watcher has stopped, because {MAX_WAITING_BYTES} bytes of events waited in it"
                );
            }
            self.waiting.push(event);
            Ok(())
        });
        self.failure = kept.err().as_ref().map(flatten);
        self.failure.is_none()
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Named {
    watcher_id: String,
}

const UNKNOWN: &str = "there is no such watcher; a pause, or a restart of the host's daemon, ends them all";

/// A failure comes after the events that preceded it.
pub async fn poll(visit: Extension<Visit>, Message(named): Message<Named>) -> Answer<Json<Value>> {
    match lock(&visit.daemon.e2b.watchers.0).get_mut(&(visit.id.clone(), named.watcher_id)) {
        None => refuse!(NotFound, "{UNKNOWN}"),
        Some(Watcher { waiting, failure: Some(failure), .. }) if waiting.is_empty() => {
            Err(failure.clone().into())
        }
        Some(watcher) => {
            watcher.bytes = 0;
            Ok(Json(json!({"events": std::mem::take(&mut watcher.waiting)})))
        }
    }
}

pub async fn remove(visit: Extension<Visit>, Message(named): Message<Named>) -> Answer<Json<Value>> {
    match lock(&visit.daemon.e2b.watchers.0).remove(&(visit.id.clone(), named.watcher_id)) {
        None => refuse!(NotFound, "{UNKNOWN}"),
        Some(_) => Ok(Json(json!({}))),
    }
}
