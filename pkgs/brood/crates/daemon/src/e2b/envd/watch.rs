//! Watching a folder, and streaming its changes.

use super::connect::{self, Message};
use super::filesystem::{describe, is_folder};
use super::messages::watch::{Change, ChangeKind, Watch, WatchEvent};
use super::visit::{Visit, from_home};
use crate::http::Answer;
use axum::Extension;
use axum::http::HeaderMap;
use axum::response::Response;
use brood_core::vm::tasks::{GuestTask, TaskInput};
use brood_core::{Result, refuse};
use brood_wire::task::{FileChange, FileEvent, Notice, Task};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use std::future::ready;
use std::path::Path;

pub enum Report {
    Change(Change),
    /// This answers [`Watching::ask_to_catch_up`].
    CaughtUp,
}

pub struct Watching {
    pub reports: BoxStream<'static, Result<Report>>,
    /// The first release's agent takes no questions.
    questions: Option<TaskInput>,
}

impl Watching {
    /// Returns only once no change can be missed.
    pub async fn begin(visit: &Visit, Watch { path, recursive, include_entry }: Watch) -> Result<Self> {
        let folder = visit.examine(&path).await?;
        if !is_folder(&folder) {
            refuse!(BadRequest, "{path:?} is not a folder");
        }
        let path = from_home(&path)?;
        let task = Task::WatchWithNotices { path: path.clone(), recursive, with_entries: include_entry };
        let has_notices = include_entry || visit.can(&task).await?;
        let task = if has_notices { task } else { Task::Watch { path, recursive } };
        let task = visit.start(task).await?.opened().await?;
        let questions = has_notices.then(|| task.input());
        let notices = stream::try_unfold(task, move |task| next_notice(task, has_notices));
        let reports = notices.try_filter_map(move |notice| ready(report(notice, &folder.path)));
        Ok(Self { reports: reports.boxed(), questions })
    }

    /// Says whether a [`Report::CaughtUp`] will come.
    pub async fn ask_to_catch_up(&mut self) -> bool {
        let Some(questions) = &self.questions else { return false };
        questions.write(&[0]).await.is_ok()
    }
}

async fn next_notice(mut task: GuestTask, has_notices: bool) -> Result<Option<(Notice, GuestTask)>> {
    let notice = if has_notices {
        task.next_record(&mut 0).await?
    } else {
        task.next_record(&mut 0).await?.map(|event| Notice::Change(event, None))
    };
    Ok(notice.map(|notice| (notice, task)))
}

fn report(notice: Notice, folder: &str) -> Result<Option<Report>> {
    let Notice::Change(FileEvent { kind, path }, entry) = notice else { return Ok(Some(Report::CaughtUp)) };
    let kind = match kind {
        FileChange::Watching => return Ok(None),
        FileChange::Created => ChangeKind::Create,
        FileChange::Written => ChangeKind::Write,
        FileChange::Attributes => ChangeKind::Chmod,
        FileChange::Moved => ChangeKind::Rename,
        FileChange::Removed => ChangeKind::Remove,
        FileChange::Overflow => {
            refuse!(GuestFailed, "changes came faster than they were read, and some are lost")
        }
    };
    let name = Path::new(&path).strip_prefix(folder).ok().and_then(Path::to_str);
    let name = name.filter(|name| !name.is_empty()).unwrap_or(".").into();
    let entry = entry.map(|entry| Box::new(describe(*entry)));
    Ok(Some(Report::Change(Change { name, kind, entry })))
}

pub async fn stream(
    visit: Extension<Visit>,
    headers: HeaderMap,
    Message(watch): Message<Watch>,
) -> Answer<Response> {
    let reports = Watching::begin(&visit, watch).await?.reports;
    let stream_visit = visit.0.clone();
    let events = reports.map_ok(|report| match report {
        Report::Change(change) => WatchEvent::Filesystem(change),
        Report::CaughtUp => WatchEvent::Keepalive {},
    });
    let events = events.map_err(move |error| stream_visit.fault(&error));
    let messages = stream::iter([Ok(WatchEvent::Start {})]).chain(events);
    Ok(connect::answer(&visit, &headers, messages, || WatchEvent::Keepalive {}))
}
