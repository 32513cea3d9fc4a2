//! The requests that any key may send. Those that return an [`Answer`] leave it to the test to judge.

use super::client::{Answer, Client, Exchange, Stream};
use super::waiting::until_some;
use brood_api::{Checkpoint, Completed, Sandbox, SandboxState, Template, Upload, Volume, stream};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

impl Client {
    #[track_caller]
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> T {
        self.ask(&format!("GET {path}")).json()
    }

    pub fn try_create(&self, request: Value) -> Answer {
        self.send("POST /v1/sandboxes", request)
    }

    /// Returns the id of a new sandbox of the template.
    #[track_caller]
    pub fn create(&self, template: &str) -> String {
        self.create_with(json!({ "template": template })).id
    }

    #[track_caller]
    pub fn create_with(&self, request: Value) -> Sandbox {
        self.try_create(request).json()
    }

    #[track_caller]
    pub fn inspect(&self, id: &str) -> Sandbox {
        self.get(&format!("/v1/sandboxes/{id}"))
    }

    /// Returns the ids of the running and paused sandboxes, oldest first.
    pub fn list(&self) -> Vec<String> {
        ids(&self.get::<Vec<Sandbox>>("/v1/sandboxes"))
    }

    /// The same, with those that have ended.
    pub fn list_all(&self) -> Vec<String> {
        ids(&self.get::<Vec<Sandbox>>("/v1/sandboxes?all=true"))
    }

    #[track_caller]
    pub fn await_state(&self, id: &str, state: SandboxState) -> Sandbox {
        until_some(|| Some(self.inspect(id)).filter(|sandbox| sandbox.state == state))
    }

    /// Starts an action on a sandbox, such as `pause`.
    pub fn begin_action(&self, id: &str, action: &str, body: Value) -> Exchange {
        self.begin(&format!("POST /v1/sandboxes/{id}/{action}"), body)
    }

    pub fn pause(&self, id: &str) -> Answer {
        self.begin_action(id, "pause", Value::Null).answer()
    }

    pub fn resume(&self, id: &str) -> Answer {
        self.resume_with(id, Value::Null)
    }

    pub fn resume_with(&self, id: &str, request: Value) -> Answer {
        self.begin_action(id, "resume", request).answer()
    }

    pub fn fork(&self, id: &str) -> Answer {
        self.begin_action(id, "fork", Value::Null).answer()
    }

    pub fn save(&self, id: &str, name: &str) -> Answer {
        self.begin_action(id, "save", json!({ "name": name })).answer()
    }

    pub fn checkpoint(&self, id: &str) -> Answer {
        self.begin_action(id, "checkpoints", json!({})).answer()
    }

    /// Returns the oldest first.
    pub fn checkpoint_ids(&self, id: &str) -> Vec<String> {
        let all: Vec<Checkpoint> = self.get(&format!("/v1/sandboxes/{id}/checkpoints"));
        all.into_iter().map(|checkpoint| checkpoint.id).collect()
    }

    pub fn remove_checkpoint(&self, id: &str, checkpoint: &str) -> Answer {
        self.ask(&format!("DELETE /v1/sandboxes/{id}/checkpoints/{checkpoint}"))
    }

    pub fn roll_back(&self, id: &str) -> Answer {
        self.begin_action(id, "rollback", Value::Null).answer()
    }

    pub fn undo(&self, id: &str) -> Answer {
        self.begin_action(id, "undo", Value::Null).answer()
    }

    pub fn set_timeout(&self, id: &str, timeout_ms: u64) -> Answer {
        self.send(&format!("PUT /v1/sandboxes/{id}/timeout"), json!({ "timeout_ms": timeout_ms }))
    }

    pub fn set_network(&self, id: &str, network: Value) -> Answer {
        self.send(&format!("PUT /v1/sandboxes/{id}/network"), network)
    }

    pub fn remove(&self, id: &str) -> Answer {
        self.ask(&format!("DELETE /v1/sandboxes/{id}"))
    }

    pub fn begin_exec(&self, id: &str, script: &str) -> Exchange {
        self.begin_action(id, "exec", command(script))
    }

    pub fn try_exec(&self, id: &str, script: &str) -> Answer {
        self.begin_exec(id, script).answer()
    }

    /// Runs a script that must succeed. Returns its lines of output, with spaces between them.
    #[track_caller]
    pub fn exec(&self, id: &str, script: &str) -> String {
        self.try_exec(id, script).output()
    }

    pub fn stream_exec(&self, id: &str, script: &str) -> Stream {
        self.with_header("accept", stream::MEDIA_TYPE).begin_exec(id, script).stream()
    }

    pub fn begin_run(&self, sandbox: Value, script: &str) -> Exchange {
        self.begin("POST /v1/run", json!({ "sandbox": sandbox, "command": command(script) }))
    }

    pub fn try_run(&self, template: &str, script: &str) -> Answer {
        self.begin_run(json!({ "template": template }), script).answer()
    }

    /// Like [`Self::exec`], in a sandbox that ends with the script.
    #[track_caller]
    pub fn run(&self, template: &str, script: &str) -> String {
        self.try_run(template, script).output()
    }

    #[track_caller]
    pub fn run_with(&self, sandbox: Value, script: &str) -> String {
        self.begin_run(sandbox, script).answer().output()
    }

    pub fn stream_run(&self, template: &str, script: &str) -> Stream {
        self.with_header("accept", stream::MEDIA_TYPE)
            .begin_run(json!({ "template": template }), script)
            .stream()
    }

    /// Follows the events from now on.
    pub fn events(&self) -> Stream {
        self.begin("GET /v1/events", Value::Null).stream()
    }

    pub fn create_volume(&self, name: &str, size_mib: u32) -> Answer {
        self.send("POST /v1/volumes", json!({ "name": name, "size_mib": size_mib }))
    }

    pub fn volume_names(&self) -> Vec<String> {
        self.get::<Vec<Volume>>("/v1/volumes").into_iter().map(|volume| volume.name).collect()
    }

    #[track_caller]
    pub fn template(&self, name: &str) -> Template {
        self.get(&format!("/v1/templates/{name}"))
    }

    pub fn template_names(&self) -> Vec<String> {
        self.get::<Vec<Template>>("/v1/templates").into_iter().map(|template| template.name).collect()
    }

    /// Builds a template as a key that is not an admin's has to. The options are further fields of the request.
    #[track_caller]
    pub fn upload_and_build(&self, name: &str, archive: Vec<u8>, mut options: Value) -> Answer {
        let upload: Upload = self.send_bytes("POST /v1/uploads", archive).json();
        options["name"] = name.into();
        options["image"] = upload.image.into();
        self.send("POST /v1/templates", options)
    }
}

impl Answer {
    /// Returns the lines of a command that must have succeeded, with spaces between them.
    #[track_caller]
    pub fn output(&self) -> String {
        let completed: Completed = self.json();
        assert_eq!(completed.exit.code, 0, "{completed:?}");
        completed.stdout.lines().collect::<Vec<_>>().join(" ")
    }
}

fn command(script: &str) -> Value {
    json!({ "argv": ["sh", "-c", script] })
}

pub fn ids(sandboxes: &[Sandbox]) -> Vec<String> {
    sandboxes.iter().map(|sandbox| sandbox.id.clone()).collect()
}

/// Returns the `volumes` of a create that mounts this volume at `/v`.
pub fn mounts(volume: &str) -> Value {
    json!([{ "volume": volume, "path": "/v" }])
}

/// A key for the configuration to declare.
pub struct GeneratedKey {
    pub secret: String,
    sha256: String,
}

impl GeneratedKey {
    pub fn new() -> Self {
        let secret = format!("e2b_{}", brood_core::support::random_hex::<20>());
        Self { sha256: hex::encode(Sha256::digest(&secret)), secret }
    }

    /// Returns the table that declares it under this name.
    pub fn declared_as(&self, name: &str) -> String {
        format!("[keys.{name}]\nsha256 = '{}'\n", self.sha256)
    }
}
