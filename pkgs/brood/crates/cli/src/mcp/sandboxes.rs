//! The tools that make, list, expose and end sandboxes.

use super::{Failure, Server, milliseconds};
use crate::client::{Body, idempotency_key};
use brood_api::{self as api, CreatePreview, CreateSandbox, Env, ForkSandbox};
use hyper::Method;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::{Json, tool, tool_router};
use serde::{Deserialize, Serialize};
use std::num::{NonZeroU8, NonZeroU16, NonZeroU32};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Create {
    /// A template of the host. Leave out both this and image for the default one.
    template: Option<String>,
    /// A container image in a registry, such as python:3.13. Its first use takes a while.
    image: Option<String>,
    /// Environment variables for every command.
    #[serde(default)]
    env: Env,
    /// The sandbox ends this long from now, in use or not.
    timeout_seconds: Option<NonZeroU32>,
    /// Take a checkpoint before each command, cell and write, so that undo can revert it.
    #[serde(default)]
    undoable: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Fork {
    sandbox_id: String,
    /// How many copies. By default 1.
    count: Option<NonZeroU8>,
    /// The copies end this long from now.
    timeout_seconds: Option<NonZeroU32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Expose {
    sandbox_id: String,
    /// The port on which the server listens, at any of the sandbox's addresses.
    port: NonZeroU16,
    /// How long the URL works. By default an hour.
    ttl_seconds: Option<NonZeroU32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Destroy {
    sandbox_id: String,
}

#[derive(Serialize, JsonSchema)]
struct Sandbox {
    sandbox_id: String,
    template: String,
    /// running or paused
    state: String,
    /// When it ends, in RFC 3339.
    expires_at: Option<String>,
    /// The sandbox that it is a fork of.
    parent: Option<String>,
}

impl From<api::Sandbox> for Sandbox {
    fn from(api::Sandbox { id, template, state, expires_at, parent, .. }: api::Sandbox) -> Self {
        Self { sandbox_id: id, template, state: state.to_string(), expires_at, parent }
    }
}

#[derive(Serialize, JsonSchema)]
struct Sandboxes {
    sandboxes: Vec<Sandbox>,
}

impl From<Vec<api::Sandbox>> for Sandboxes {
    fn from(all: Vec<api::Sandbox>) -> Self {
        Self { sandboxes: all.into_iter().map(Sandbox::from).collect() }
    }
}

#[derive(Serialize, JsonSchema)]
struct Preview {
    /// Its query holds the token that grants access.
    url: String,
    expires_at: String,
}

#[derive(Serialize, JsonSchema)]
struct Destroyed {
    /// The id of the sandbox.
    destroyed: String,
}

impl Server {
    pub(super) async fn create(
        &self,
        template: String,
        env: Env,
        lifetime_ms: u64,
        undoable: bool,
    ) -> anyhow::Result<api::Sandbox> {
        let request = CreateSandbox {
            timeout_ms: Some(lifetime_ms),
            template,
            env,
            undoable,
            metadata: self.mark(),
            network: self.options.network.clone().policy(),
            ..Default::default()
        };
        let key = idempotency_key(None)?;
        let body = || Body::keyed(&request, &key);
        let _room = self.admit(1).await?;
        self.client.insist(Method::POST, "/v1/sandboxes", body).await
    }
}

#[tool_router(router = sandbox_tools, vis = "pub(super)")]
impl Server {
    /// Create a sandbox: a fresh, isolated Linux virtual machine. Its files and processes stay from one call
    /// to the next, until it is destroyed or its timeout passes.
    #[tool(annotations(title = "Create a sandbox", destructive_hint = false))]
    async fn create_sandbox(&self, Parameters(create): Parameters<Create>) -> Result<Json<Sandbox>, Failure> {
        let lifetime_ms = self.lifetime(create.timeout_seconds)?;
        let template = self.template(create.template, create.image).await?;
        Ok(Json(self.create(template, create.env, lifetime_ms, create.undoable).await?.into()))
    }

    /// List the sandboxes that you can use.
    #[tool(annotations(title = "List sandboxes", read_only_hint = true, open_world_hint = false))]
    async fn list_sandboxes(&self) -> Result<Json<Sandboxes>, Failure> {
        Ok(Json(self.ours().await?.into()))
    }

    /// Copy a sandbox as it is now, with its files, memory and running processes. Each copy then goes its own
    /// way. Use it to try several approaches from one set-up.
    #[tool(annotations(title = "Fork a sandbox", destructive_hint = false, open_world_hint = false))]
    async fn fork_sandbox(&self, Parameters(fork): Parameters<Fork>) -> Result<Json<Sandboxes>, Failure> {
        let path = self.route(&fork.sandbox_id).await? + "/fork";
        let count = fork.count.map_or(1, NonZeroU8::get);
        let timeout_ms = Some(self.lifetime(fork.timeout_seconds)?);
        let request = ForkSandbox { count: Some(count.into()), timeout_ms, metadata: self.mark() };
        let _room = self.admit(count.into()).await?;
        let children: Vec<api::Sandbox> = self.client.call(Method::POST, &path, &request).await?;
        Ok(Json(children.into()))
    }

    /// Get a URL at which the user can open an HTTP or WebSocket server that runs in a sandbox. Anybody who has
    /// the URL can use it. Start the server with run_command, in the background.
    #[tool(annotations(title = "Get a preview URL", destructive_hint = false))]
    async fn get_preview_url(
        &self,
        Parameters(expose): Parameters<Expose>,
    ) -> Result<Json<Preview>, Failure> {
        let path = self.route(&expose.sandbox_id).await? + "/previews";
        let request = CreatePreview { port: expose.port.get(), ttl_ms: expose.ttl_seconds.map(milliseconds) };
        let api::Preview { url, expires_at, .. } = self.client.call(Method::POST, &path, &request).await?;
        Ok(Json(Preview { url, expires_at }))
    }

    /// End a sandbox. Its processes are killed and its files are lost for good. Its forks stay.
    #[tool(annotations(
        title = "Destroy a sandbox",
        destructive_hint = true,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn destroy_sandbox(
        &self,
        Parameters(destroy): Parameters<Destroy>,
    ) -> Result<Json<Destroyed>, Failure> {
        self.client.delete(&self.route(&destroy.sandbox_id).await?, false).await?;
        Ok(Json(Destroyed { destroyed: destroy.sandbox_id }))
    }
}
