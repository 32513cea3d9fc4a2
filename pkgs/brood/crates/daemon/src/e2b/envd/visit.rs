//! A request that has been let into a sandbox, and what all of envd's handlers do there.

use super::fault::Fault;
use super::metadata;
use crate::http::Answer;
use axum::Extension;
use axum::http::StatusCode;
use brood_api::ErrorCode;
use brood_core::vm::tasks::{GuestTask, checked};
use brood_core::{Core, Error, Result};
use brood_wire::command::Spec;
use brood_wire::task::{Detailed, MAX_LISTED, Metadata, Surveyed, Task};
use std::sync::Arc;

/// A request's sandbox, and the user that it acts as.
#[derive(Clone)]
pub struct Visit {
    pub core: Arc<Core>,
    pub id: String,
    pub user: Option<String>,
}

impl Visit {
    /// Starts a task on files as the visit's user, in that user's home. This can resume the sandbox.
    pub async fn start(&self, task: Task) -> Result<GuestTask> {
        let sandbox = self.core.sandbox(&self.id)?;
        let worker = sandbox.awake().await?;
        let spec = sandbox.defaults().await?.task(task, self.user.clone())?;
        let worker = sandbox.before_task(worker, &spec).await?;
        GuestTask::start(worker, Spec { login: true, workdir: String::new(), create_workdir: false, ..spec })
            .await
    }

    /// Says whether the sandbox's agent knows the task. One that an earlier release started may not.
    pub async fn can(&self, task: &Task) -> Result<bool> {
        let worker = self.core.sandbox(&self.id)?.awake().await?;
        Ok(task.revision() <= worker.agent_revision().await?)
    }

    /// Runs a task that has no output to its end.
    pub async fn perform(&self, task: Task) -> Result<()> {
        self.start(task).await?.finish().await
    }

    /// Describes the entries down to `depth`, or with 0 the path itself.
    pub async fn survey(&self, path: &str, depth: u32) -> Result<Vec<Detailed>> {
        let path = from_home(path)?;
        let most = if depth == 0 { 1 } else { MAX_LISTED };
        let task = Task::SurveyWithMetadata { path: path.clone(), depth };
        if self.can(&task).await? {
            let overhead = |it: &Detailed| metadata::overhead(&it.metadata);
            return self.start(task).await?.weighed_records(most, overhead).await;
        }
        // This sandbox has refused every write with metadata.
        let entries = self.start(Task::Survey { path, depth }).await?.records(most).await?;
        Ok(entries.into_iter().map(|entry| Detailed { entry, metadata: Metadata::new() }).collect())
    }

    /// Describes one file or folder.
    pub async fn examine_closely(&self, path: &str) -> Result<Detailed> {
        let entry = self.survey(path, 0).await?.pop();
        entry.ok_or_else(|| Error::new(ErrorCode::GuestFailed, "the agent sent nothing"))
    }

    pub async fn examine(&self, path: &str) -> Result<Surveyed> {
        Ok(self.examine_closely(path).await?.entry)
    }

    pub fn fault(&self, error: &Error) -> Fault {
        Fault::of(&self.core, Some(&self.id), error)
    }
}

/// Checks a client's path. A leading `~` becomes `.`, because a task's relative paths start at the user's home.
pub fn from_home(path: &str) -> Result<String> {
    checked(match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => format!(".{rest}"),
        _ if path.is_empty() => ".".into(),
        _ => path.into(),
    })
}

/// The health check wakes no sandbox, because the SDKs ask it to learn why a request failed.
pub async fn health(visit: Extension<Visit>) -> Answer<StatusCode> {
    visit.core.sandbox(&visit.id)?.worker()?;
    Ok(StatusCode::NO_CONTENT)
}
