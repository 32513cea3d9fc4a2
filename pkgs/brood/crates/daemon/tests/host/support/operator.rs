//! The requests that only the host's operator may send.

use super::client::{Answer, Client};
use super::host::Host;
use super::image::Image;
use super::waiting::eventually;
use brood_api::{ApiKey, Built, Pool, Template};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

impl Host {
    /// Builds a template of the usual image. The options are further fields of the request.
    pub fn try_build(&self, name: &str, mut options: Value) -> Answer {
        options["name"] = name.into();
        options["image"] = self.image().into();
        self.send("POST /v1/templates", options)
    }

    #[track_caller]
    pub fn build(&self, name: &str, options: Value) -> Template {
        self.try_build(name, options).json::<Built>().template
    }

    /// Builds a template that shares its root disk with no other.
    #[track_caller]
    pub fn build_own_image(&self, name: &str) -> Built {
        self.upload_and_build(name, Image::with_file(name).archive(), json!({})).json()
    }

    pub fn root_disk_of(&self, template: &Template) -> PathBuf {
        self.path(&format!("state/images/{}.erofs", template.image_id.replace("sha256:", "")))
    }

    /// Returns the folder of a template's snapshot.
    pub fn snapshot_of(&self, template: &str) -> PathBuf {
        self.path("state/snapshots").join(self.template(template).id)
    }

    /// Creates a key with the default quotas, and returns a client that has it.
    #[track_caller]
    pub fn tenant(&self, name: &str) -> Client {
        self.tenant_with(json!({ "name": name }))
    }

    #[track_caller]
    pub fn tenant_with(&self, request: Value) -> Client {
        self.stranger().with_key(&self.create_key(request))
    }

    /// Returns the key's secret.
    #[track_caller]
    pub fn create_key(&self, request: Value) -> String {
        self.send("POST /v1/keys", request).json::<ApiKey>().secret.unwrap()
    }

    pub fn describe(&self) -> brood_api::Host {
        self.get("/v1/host")
    }

    /// Gives the requests that have been sent a chance to arrive, since the daemon takes connections in order. This may
    /// decide which race a test covers, but never whether it passes.
    pub fn catch_up(&self) {
        self.describe();
    }

    pub fn set_pool(&self, template: &str, sizes: Value) -> Answer {
        self.send(&format!("PUT /v1/pools/{template}"), sizes)
    }

    pub fn pools(&self) -> Vec<Pool> {
        self.get("/v1/pools")
    }

    /// Waits until the template has a pool, since a declared one comes in the background.
    #[track_caller]
    pub fn pool(&self, template: &str) -> Pool {
        self.await_pool(template, |_| true)
    }

    #[track_caller]
    pub fn await_pool(&self, template: &str, is_wanted: impl Fn(&Pool) -> bool) -> Pool {
        eventually(|| match self.pools().into_iter().find(|pool| pool.template == template) {
            Some(pool) if is_wanted(&pool) => Ok(pool),
            other => Err(format!("the pool of {template} is {other:?}")),
        })
    }

    #[track_caller]
    pub fn full_pool(&self, template: &str) -> Pool {
        self.await_pool(template, |pool| pool.hot == pool.target_hot && pool.parked == pool.target_parked)
    }

    /// Sets a pool's sizes, and waits until it has them.
    #[track_caller]
    pub fn fill_pool(&self, template: &str, sizes: Value) -> Pool {
        self.set_pool(template, sizes).succeeds();
        self.full_pool(template)
    }

    pub fn member_ids(&self, template: &str) -> BTreeSet<String> {
        self.pool(template).members.into_iter().map(|member| member.id).collect()
    }

    /// Drains the host, and pauses at once what still runs.
    pub fn drain(&self) -> brood_api::Drained {
        self.send("POST /v1/host/drain", json!({ "timeout_ms": 0 })).json()
    }

    /// Returns the ids of the sandboxes that were resumed.
    pub fn end_drain(&self) -> Vec<String> {
        self.ask("DELETE /v1/host/drain").json::<brood_api::Undrained>().resumed
    }

    pub fn metrics(&self) -> BTreeMap<String, f64> {
        let text = self.ask("GET /v1/metrics").text();
        let samples =
            text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(' '));
        samples.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
    }

    /// Says whether the database or its log holds these bytes anywhere.
    pub fn database_contains(&self, text: &str) -> bool {
        let files = self.names_in("state").into_iter().filter(|name| name.starts_with("state.db"));
        let mut contents = files.map(|name| std::fs::read(self.path("state").join(name)).unwrap());
        contents.any(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
    }
}
