//! Checkpoints, rollbacks and undo.

use crate::arguments::CheckpointsAction;
use crate::client::{Body, Client, sandbox_route, segment};
use crate::process::act_on_each;
use crate::show;
use anyhow::Result;
use brood_api::{Checkpoint, CreateCheckpoint, RollBackSandbox, RolledBack};
use hyper::Method;

// None of these requests is sent again when the daemon hangs up. A second undo would go two steps back.

pub async fn take(client: &Client, id: &str, name: Option<String>, json: bool) -> Result<()> {
    let path = sandbox_route(id) + "/checkpoints";
    let checkpoint: Checkpoint = client.call(Method::POST, &path, &CreateCheckpoint { name }).await?;
    show::either(json, &checkpoint, |it| show::line(&it.id))
}

pub async fn roll_back(client: &Client, id: &str, checkpoint: Option<String>, json: bool) -> Result<()> {
    let path = sandbox_route(id) + "/rollback";
    let outcome: RolledBack = client.call(Method::POST, &path, &RollBackSandbox { checkpoint }).await?;
    show::either(json, &outcome, |it| show::line(&it.checkpoint.id))
}

pub async fn undo(client: &Client, id: &str, json: bool) -> Result<()> {
    let path = sandbox_route(id) + "/undo";
    let outcome: RolledBack = client.exchange(Method::POST, &path, Body::empty()).await?;
    show::either(json, &outcome, |it| show::line(it.checkpoint.before.as_deref().unwrap_or_default()))
}

/// Returns the exit status.
pub async fn act(client: &Client, action: CheckpointsAction) -> Result<u8> {
    match action {
        CheckpointsAction::Ls { id, json } => {
            let all: Vec<Checkpoint> = client.get(&(sandbox_route(&id) + "/checkpoints")).await?;
            show::either(json, &all, |all| show::checkpoints(all))?;
            Ok(0)
        }
        CheckpointsAction::Rm { id, checkpoints } => {
            let route =
                |checkpoint: &str| format!("{}/checkpoints/{}", sandbox_route(&id), segment(checkpoint));
            act_on_each(&checkpoints, async |checkpoint| client.delete(&route(checkpoint), false).await).await
        }
    }
}
