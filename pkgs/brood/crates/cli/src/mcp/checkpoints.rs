//! The tools that take checkpoints of a sandbox, and that go back to them.

use super::{Failure, Server};
use crate::client::{Body, segment};
use brood_api::{self as api, CreateCheckpoint, RollBackSandbox, RolledBack};
use hyper::Method;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::{Json, tool, tool_router};
use serde::{Deserialize, Serialize};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Take {
    sandbox_id: String,
    /// It can stand for the checkpoint's id. It takes a-z, 0-9, '.', '_' and '-'.
    name: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct InSandbox {
    sandbox_id: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct RollBack {
    sandbox_id: String,
    /// Its id or its name. By default the newest from create_checkpoint.
    checkpoint: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Delete {
    sandbox_id: String,
    /// Its id or its name.
    checkpoint: String,
}

#[derive(Serialize, JsonSchema)]
struct Checkpoint {
    checkpoint_id: String,
    name: Option<String>,
    /// In RFC 3339.
    created_at: String,
    /// If an undoable sandbox took it by itself, what was about to be done.
    before: Option<String>,
}

impl From<api::Checkpoint> for Checkpoint {
    fn from(api::Checkpoint { id, name, created_at, before, .. }: api::Checkpoint) -> Self {
        Self { checkpoint_id: id, name, created_at, before }
    }
}

#[derive(Serialize, JsonSchema)]
struct Checkpoints {
    /// Oldest first.
    checkpoints: Vec<Checkpoint>,
}

#[derive(Serialize, JsonSchema)]
struct Deleted {
    deleted: String,
}

#[tool_router(router = checkpoint_tools, vis = "pub(super)")]
impl Server {
    /// Remember a sandbox as it is now, with its files, memory and running processes, so that rollback_sandbox can
    /// bring that back. It is quick. Use it before a step that may do damage.
    #[tool(annotations(title = "Take a checkpoint", destructive_hint = false, open_world_hint = false))]
    async fn create_checkpoint(
        &self,
        Parameters(take): Parameters<Take>,
    ) -> Result<Json<Checkpoint>, Failure> {
        let path = self.route(&take.sandbox_id).await? + "/checkpoints";
        let request = CreateCheckpoint { name: take.name };
        let checkpoint: api::Checkpoint = self.client.call(Method::POST, &path, &request).await?;
        Ok(Json(checkpoint.into()))
    }

    /// List a sandbox's checkpoints.
    #[tool(annotations(title = "List checkpoints", read_only_hint = true, open_world_hint = false))]
    async fn list_checkpoints(
        &self,
        Parameters(list): Parameters<InSandbox>,
    ) -> Result<Json<Checkpoints>, Failure> {
        let path = self.route(&list.sandbox_id).await? + "/checkpoints";
        let all: Vec<api::Checkpoint> = self.client.get(&path).await?;
        Ok(Json(Checkpoints { checkpoints: all.into_iter().map(Checkpoint::from).collect() }))
    }

    /// Delete a checkpoint, to make room for others. The sandbox does not change.
    #[tool(annotations(title = "Delete a checkpoint", destructive_hint = true, open_world_hint = false))]
    async fn delete_checkpoint(
        &self,
        Parameters(delete): Parameters<Delete>,
    ) -> Result<Json<Deleted>, Failure> {
        let route = self.route(&delete.sandbox_id).await?;
        self.client.delete(&format!("{route}/checkpoints/{}", segment(&delete.checkpoint)), false).await?;
        Ok(Json(Deleted { deleted: delete.checkpoint }))
    }

    /// Put a sandbox's files, memory and processes back as they were at a checkpoint, and return that checkpoint. All
    /// that has happened in it since is lost, but what it has sent over the network stays sent. It keeps its id and URLs.
    #[tool(annotations(title = "Roll a sandbox back", destructive_hint = true, open_world_hint = false))]
    async fn rollback_sandbox(
        &self,
        Parameters(roll_back): Parameters<RollBack>,
    ) -> Result<Json<Checkpoint>, Failure> {
        let path = self.route(&roll_back.sandbox_id).await? + "/rollback";
        let request = RollBackSandbox { checkpoint: roll_back.checkpoint };
        let outcome: RolledBack = self.client.call(Method::POST, &path, &request).await?;
        Ok(Json(outcome.checkpoint.into()))
    }

    /// Revert the last run_command, run_code or write_file in a sandbox that was created as undoable, even if that only
    /// looked at something. The result's `before` says which it was. Each further call goes one more step back.
    #[tool(annotations(title = "Undo the last step", destructive_hint = true, open_world_hint = false))]
    async fn undo(&self, Parameters(undo): Parameters<InSandbox>) -> Result<Json<Checkpoint>, Failure> {
        let path = self.route(&undo.sandbox_id).await? + "/undo";
        let outcome: RolledBack = self.client.exchange(Method::POST, &path, Body::empty()).await?;
        Ok(Json(outcome.checkpoint.into()))
    }
}
