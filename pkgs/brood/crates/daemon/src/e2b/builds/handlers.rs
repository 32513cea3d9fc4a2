//! Asking for a build, starting it and polling it.

use super::messages::{AcceptedBuild, BuildStatus, LogWindow, NewBuild, Phase, Registry, Start};
use super::steps;
use super::table::{Build, Builds};
use crate::e2b::errors::unsupported;
use crate::e2b::messages::templates::Size;
use crate::http::extract::{Body, Path, Query};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use brood_api::name::Name;
use brood_api::{BuildTemplate, Credential, Dockerfile, Pull};
use brood_core::host::keys::Caller;
use brood_core::state::db::BuildRecord;
use brood_core::state::names::{DEFAULT_TAG, check_name, family_of, tag_of};
use brood_core::templates::progress::BuildProgress;
use brood_core::templates::recipe::{Foundation, Recipe};
use brood_core::templates::{requests, tags};
use brood_core::{Core, Error, Result, refuse};
use brood_wire::zygote::Shape;
use std::sync::Arc;

// A template gets the CPUs and the memory that it would get from E2B.
const DEFAULT_VCPUS: u8 = 2;
const DEFAULT_MEMORY_MIB: u32 = 1024;
const MIN_DISK_MIB: u32 = 8192;

pub async fn create(
    State(builds): State<Arc<Builds>>,
    caller: Who,
    Body(new, _): Body<NewBuild>,
) -> Answer<(StatusCode, Json<AcceptedBuild>)> {
    new.unknown.check()?;
    let tagged_name = new.name.or(new.alias).unwrap_or_default();
    let name = family_of(&tagged_name);
    let family = caller.qualify(&name);
    check_name("template", &family)?;
    let mut tags = new.tags.unwrap_or_default();
    tags.extend(tag_of(&tagged_name).map(String::from));
    // As with E2B, a build that is given tags leaves the name without a tag as it is.
    if tags.is_empty() {
        tags.insert(DEFAULT_TAG.into());
    }
    let names = tags::names_of(&family, &tags)?;
    // The disk is an eighth larger than the free space, because the file system's own tables take some of it.
    let free_mib = new.min_free_disk_mb.unwrap_or(0);
    let disk_mib = free_mib.saturating_add(free_mib / 8).max(MIN_DISK_MIB);
    let vcpus = new.cpu_count.unwrap_or(DEFAULT_VCPUS);
    let memory_mib = new.memory_mb.unwrap_or(DEFAULT_MEMORY_MIB);
    Shape { vcpus, memory_mib }.check().map_err(Error::bad_request)?;
    brood_api::limits::disk(disk_mib).map_err(Error::bad_request)?;

    let build = Build::new(&caller, family, names, Size { vcpus, memory_mib, disk_mib });
    let id = build.record.id.clone();
    let count = builds.add(build)?;
    // The task that expires builds ends with the last of them, so the first one starts it again.
    if count == 1 {
        tokio::spawn(async move { builds.expire().await });
    }
    Ok((StatusCode::ACCEPTED, Json(AcceptedBuild::new(&name, id, tags))))
}

pub async fn start(
    core: SharedCore,
    State(builds): State<Arc<Builds>>,
    caller: Who,
    Path([template, id]): Path<[String; 2]>,
    Body(start, _): Body<Start>,
) -> Answer<StatusCode> {
    let take = |build: &mut Build| Some((build.request.take()?, build.record.clone(), build.names.clone()));
    let Some((mut request, record, mut names)) = builds.with(&caller, &template, &id, take)? else {
        refuse!(Conflict, "the build has been started already");
    };
    // The request has the first name.
    let other_names = names.split_off(1);
    let recipe = prepare(&core, &builds, &caller, &mut request, start, record, other_names);
    builds.drop_unwanted_archives(&caller.owner());
    let recipe = recipe.inspect_err(|_| builds.remove(&id))?;
    tokio::spawn(async move {
        let (progress, mut events) = BuildProgress::followed();
        let building = requests::build(&core.templates, caller.0.clone(), request, Some(recipe), progress);
        // A build is forgotten when its key is removed, and then nobody is left to read its log.
        while let Some(event) = events.recv().await {
            let _ = builds.with(&caller, &template, &id, |build| build.log.note(event));
        }
        let outcome = building.await;
        let _ = builds.with(&caller, &template, &id, |build| build.log.end(outcome.err()));
    });
    Ok(StatusCode::ACCEPTED)
}

/// Returns the build's recipe, and adds to `request` what the client says only at the start.
fn prepare(
    core: &Core,
    builds: &Builds,
    caller: &Caller,
    request: &mut BuildTemplate,
    start: Start,
    record: BuildRecord,
    other_names: Vec<String>,
) -> Result<Recipe> {
    start.unknown.check()?;
    let memory_mib = request.memory_mib.max(Some(Dockerfile::MEMORY_MIB));
    let mut options = Dockerfile { vcpus: request.vcpus, memory_mib, ..Dockerfile::default() };
    let foundation = match (start.from_image, start.from_template) {
        (Some(image), None) => {
            let name: Name = image.parse().map_err(Error::bad_request)?;
            if let Some(registry) = start.from_image_registry {
                options.credentials.insert(name.registry, credential(registry)?);
            }
            Foundation::Image(image)
        }
        (None, Some(name)) => {
            let template = core.catalog.get_for(caller, &name)?.template;
            let spec = template.spec.clone();
            if spec.saved.is_some() {
                return Err(unsupported("building on a snapshot of a sandbox"));
            }
            request.env = spec.env;
            request.kernel = spec.kernel;
            request.startup = spec.startup;
            request.rehearse = spec.rehearse;
            Foundation::Template(template)
        }
        _ => refuse!(BadRequest, "a build has either `fromImage` or `fromTemplate`"),
    };
    let inherits_workdir =
        matches!(&foundation, Foundation::Template(template) if !template.spec.config.working_dir.is_empty());
    let is_at_home = !inherits_workdir && !steps::sets_workdir(&start.steps);
    if let Some(startup) = steps::startup(start.start_cmd, start.ready_cmd, is_at_home) {
        request.startup = Some(startup);
    }
    request.pull = if start.force { Pull::Always } else { Pull::Missing };
    request.dockerfile = Some(options);
    let archives = builds.archives.open(&caller.owner(), steps::hashes(&start.steps))?;
    steps::recipe(foundation, start.steps, archives, start.force, record, other_names)
}

fn credential(Registry { kind, username, password }: Registry) -> Result<Credential> {
    if kind != "registry" {
        return Err(unsupported(format_args!("logging in to {kind:?}; give a user name and a password")));
    }
    Ok(Credential { username, password, identity_token: None })
}

pub async fn status(
    State(builds): State<Arc<Builds>>,
    caller: Who,
    Path([template, id]): Path<[String; 2]>,
    Query(window): Query<LogWindow>,
) -> Answer<Json<BuildStatus>> {
    let status = builds.with(&caller, &template, &id, |build| {
        let log_entries = build.log.page(window.logs_offset, window.limit);
        BuildStatus {
            template: template.clone(),
            id: id.clone(),
            phase: if build.is_waiting() { Phase::Waiting } else { build.log.phase() },
            logs: log_entries.iter().map(|entry| entry.message.clone()).collect(),
            log_entries,
        }
    })?;
    Ok(Json(status))
}
