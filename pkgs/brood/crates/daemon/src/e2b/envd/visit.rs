//! A request that has been let into a sandbox, and what all of envd's handlers do there.

use super::fault::Fault;
use crate::http::Answer;
use axum::Extension;
use axum::http::StatusCode;
use brood_api::ErrorCode;
use brood_core::vm::tasks::{GuestTask, checked};
use brood_core::{Core, Error, Result};
use brood_wire::command::Spec;
use brood_wire::task::{Surveyed, Task};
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
        let worker = self.core.sandbox(&self.id)?.awake().await?;
        let defaults = self.core.sandbox(&self.id)?.defaults().await?;
        let spec = defaults.task(task, self.user.clone())?;
        GuestTask::start(worker, Spec { login: true, workdir: String::new(), create_workdir: false, ..spec })
            .await
    }

    /// Runs a task that has no output to its end.
    pub async fn perform(&self, task: Task) -> Result<()> {
        self.start(task).await?.finish().await
    }

    /// Describes one file or folder.
    pub async fn examine(&self, path: &str) -> Result<Surveyed> {
        let survey = self.start(Task::Survey { path: from_home(path)?, depth: 0 }).await?;
        survey
            .records(1)
            .await?
            .pop()
            .ok_or_else(|| Error::new(ErrorCode::GuestFailed, "the agent sent nothing"))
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
