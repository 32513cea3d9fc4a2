//! `Template.build`: a client asks for a build, uploads an archive for each COPY, starts it, and polls its status.

mod log;
mod steps;
mod uploads;

pub use uploads::{UPLOADS, upload, upload_link};

use super::{Others, unsupported, untagged};
use crate::api::extract::{Body, Path, Query};
use crate::api::{Answer, Shared, Who};
use crate::daemon::Daemon;
use crate::dockerfile::{Foundation, Recipe};
use crate::error::{bad_request, coded, refuse};
use crate::keys::{Caller, check_name};
use crate::lock;
use crate::progress::Progress;
use anyhow::Result;
use axum::Json;
use axum::http::StatusCode;
use brood_api::name::Name;
use brood_api::{BuildTemplate, Credential, Dockerfile, ErrorCode, Pull};
use log::Log;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const MAX_BUILDS: usize = 256;
/// Of those, for one key. Past it, the key's oldest that has ended is forgotten.
const MAX_OF_A_KEY: usize = 16;
/// How long a build waits to be started, and how long its outcome is kept.
const PATIENCE: Duration = Duration::from_hours(1);
/// E2B's.
const DEFAULT_SHAPE: (u8, u32) = (2, 1024);
const DEFAULT_DISK_MIB: u32 = 8192;

#[derive(Default)]
pub struct Builds {
    by_id: Mutex<BTreeMap<String, Build>>,
    uploads: uploads::Uploads,
}

struct Build {
    owner: Option<String>,
    name: String,
    asked: Instant,
    /// Until it is started.
    request: Option<BuildTemplate>,
    log: Log,
}

impl Builds {
    fn with<T>(
        &self,
        caller: &Caller,
        [name, id]: &[String; 2],
        action: impl FnOnce(&mut Build) -> T,
    ) -> Result<T> {
        let mut builds = lock(&self.by_id);
        let build = builds.get_mut(id).filter(|it| it.owner == caller.owner() && it.name == *name);
        let why = "it is forgotten after an hour, or when the host's daemon restarts";
        build
            .map(action)
            .ok_or_else(|| coded(ErrorCode::NotFound, format!("{name} has no build {id:?}; {why}")))
    }

    pub fn forget_key(&self, name: &str) {
        let owner = Some(name.to_owned());
        lock(&self.by_id).retain(|_, build| build.owner != owner);
        self.uploads.forget(&owner);
    }

    fn is_waiting(&self, owner: &Option<String>) -> bool {
        lock(&self.by_id).values().any(|it| it.owner == *owner && it.request.is_some())
    }

    /// A key's archives last while any of its builds may still want them.
    fn tidy(&self, owner: &Option<String>) {
        if !self.is_waiting(owner) {
            self.uploads.forget(owner);
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Asked {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub async fn request(
    daemon: Shared,
    caller: Who,
    Body(asked, _): Body<Asked>,
) -> Answer<(StatusCode, Json<Value>)> {
    asked.others.check(&[])?;
    if asked.tags.iter().flatten().any(|tag| tag != "default") {
        return Err(unsupported("template tags").into());
    }
    let name = untagged(asked.name.as_ref().or(asked.alias.as_ref()).map_or("", String::as_str))?.to_owned();
    check_name("template", &caller.qualify(&name))?;
    // The file system's own tables take some of a disk.
    let disk_mib = asked.min_free_disk_mb.map_or(0, |mib| mib.saturating_add(mib / 8)).max(DEFAULT_DISK_MIB);
    let request = BuildTemplate {
        name: Some(name.clone()),
        vcpus: asked.cpu_count.or(Some(DEFAULT_SHAPE.0)),
        memory_mib: asked.memory_mb.or(Some(DEFAULT_SHAPE.1)),
        disk_mib: Some(disk_mib),
        ..BuildTemplate::default()
    };
    crate::build::shape_of(&request).check().and(brood_api::limits::disk(disk_mib)).map_err(bad_request)?;

    let (id, owner, mut builds) = (crate::random_hex::<16>(), caller.owner(), lock(&daemon.e2b.builds.by_id));
    let own = builds.iter().filter(|(_, it)| it.owner == owner);
    if own.clone().count() >= MAX_OF_A_KEY {
        // One that was never started may have lost its client.
        let idle = own.filter(|(_, it)| it.log.has_ended() || it.request.is_some());
        match idle.min_by_key(|(_, it)| (it.request.is_some(), it.asked)).map(|(id, _)| id.clone()) {
            Some(oldest) => builds.remove(&oldest),
            None => refuse!(OverQuota, "the key has its limit of {MAX_OF_A_KEY} builds under way"),
        };
    } else if builds.len() >= MAX_BUILDS {
        refuse!(AtCapacity, "this host keeps track of its limit of {MAX_BUILDS} builds");
    }
    let (asked, log) = (Instant::now(), Log::default());
    builds.insert(id.clone(), Build { owner, name: name.clone(), asked, request: Some(request), log });
    if builds.len() == 1 {
        tokio::spawn(expire(daemon.0.clone()));
    }
    let names = [&name];
    let answer = json!({"templateID": name, "buildID": id, "public": false, "names": names, "aliases": names, "tags": []});
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

/// Runs for as long as there are builds.
async fn expire(daemon: Arc<Daemon>) {
    let builds = &daemon.e2b.builds;
    while !lock(&builds.by_id).is_empty() {
        sleep(Duration::from_mins(1)).await;
        let idle_since = |it: &Build| it.request.as_ref().map(|_| it.asked).or(it.log.ended_at());
        let is_stale = |_: &String, it: &mut Build| idle_since(it).is_some_and(|at| at.elapsed() > PATIENCE);
        let stale: Vec<_> = lock(&builds.by_id).extract_if(.., is_stale).collect();
        stale.iter().for_each(|(_, build)| builds.tidy(&build.owner));
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Registry>,
    #[serde(default)]
    force: bool,
    #[serde(default)]
    steps: Vec<steps::Given>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Deserialize)]
struct Registry {
    r#type: String,
    #[serde(default)]
    username: String,
    #[serde(default)]
    password: String,
}

pub async fn start(
    daemon: Shared,
    caller: Who,
    Path(which): Path<[String; 2]>,
    Body(start, _): Body<Start>,
) -> Answer<StatusCode> {
    let builds = &daemon.e2b.builds;
    let Some(mut request) = builds.with(&caller, &which, |build| build.request.take())? else {
        refuse!(Conflict, "the build has been started already");
    };
    let recipe = prepare(&daemon, &caller, &mut request, start);
    builds.tidy(&caller.owner());
    let recipe = recipe.inspect_err(|_| _ = lock(&builds.by_id).remove(&which[1]))?;
    tokio::spawn(async move {
        let ((progress, mut events), builds) = (Progress::followed(), &daemon.e2b.builds);
        let building =
            tokio::spawn(daemon.0.clone().build(caller.0.clone(), request, Some(recipe), progress));
        while let Some(event) = events.recv().await {
            let _ = builds.with(&caller, &which, |build| build.log.note(event));
        }
        let outcome = building.await.map_err(Into::into).flatten();
        let _ = builds.with(&caller, &which, |build| build.log.end(outcome.err()));
    });
    Ok(StatusCode::ACCEPTED)
}

/// Also completes the request.
fn prepare(daemon: &Daemon, caller: &Caller, request: &mut BuildTemplate, start: Start) -> Result<Recipe> {
    start.others.check(&[])?;
    let memory_mib = request.memory_mib.max(Some(Dockerfile::MEMORY_MIB));
    let mut options = Dockerfile { vcpus: request.vcpus, memory_mib, ..Dockerfile::default() };
    let foundation = match (start.from_image, start.from_template) {
        (Some(image), None) => {
            let name: Name = image.parse().map_err(bad_request)?;
            if let Some(Registry { r#type, username, password }) = start.from_image_registry {
                if r#type != "registry" {
                    return Err(unsupported(format_args!(
                        "logging in to {type:?}; give a user name and a password"
                    )));
                }
                options
                    .credentials
                    .insert(name.registry, Credential { username, password, identity_token: None });
            }
            Foundation::Image(image)
        }
        (None, Some(name)) => {
            let template =
                daemon.templates.get(&daemon.templates.name_for(caller, untagged(&name)?)?)?.template;
            let spec = template.spec.clone();
            if spec.saved.is_some() {
                return Err(unsupported("building on a snapshot of a sandbox"));
            }
            (request.env, request.kernel, request.startup) = (spec.env, spec.kernel, spec.startup);
            Foundation::Template(template)
        }
        _ => refuse!(BadRequest, "a build has either `fromImage` or `fromTemplate`"),
    };
    let inherits_workdir =
        matches!(&foundation, Foundation::Template(it) if !it.spec.config.working_dir.is_empty());
    let is_at_home = !inherits_workdir && !steps::sets_workdir(&start.steps);
    request.startup = steps::startup(start.start_cmd, start.ready_cmd, is_at_home).or(request.startup.take());
    request.pull = if start.force { Pull::Always } else { Pull::Missing };
    request.dockerfile = Some(options);
    let archives = daemon.e2b.builds.uploads.open(&caller.owner(), steps::hashes(&start.steps))?;
    steps::recipe(foundation, start.steps, archives, start.force)
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    #[serde(default)]
    logs_offset: usize,
    limit: Option<usize>,
}

pub async fn status(
    daemon: Shared,
    caller: Who,
    Path(which): Path<[String; 2]>,
    Query(Window { logs_offset, limit }): Query<Window>,
) -> Answer<Json<Value>> {
    let describe = |build: &mut Build| (build.log.describe(logs_offset, limit), build.request.is_some());
    let (mut answer, is_waiting) = daemon.e2b.builds.with(&caller, &which, describe)?;
    if is_waiting {
        answer["status"] = json!("waiting");
    }
    [answer["templateID"], answer["buildID"]] = which.map(Value::from);
    Ok(Json(answer))
}
