//! Describing templates and their builds.
//!
//! What the protocol calls a template is one of our families: a name with all its tags. Its builds are those that
//! have a tag now, and those under way or failed that the daemon still remembers.

use super::builds::Builds;
use super::envd;
use super::messages::templates::{BuildFilter, BuildInfo, BuildState, Page, Size, TemplateInfo};
use super::names::short_name;
use super::paging::Paging;
use crate::http::extract::{Path, Query};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::extract::State;
use axum::response::Response;
use brood_core::host::keys::Caller;
use brood_core::state::names::{DEFAULT_TAG, family_of, owner_of, tag_of};
use brood_core::templates::Entry;
use brood_core::{Core, Error, Result, refuse};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The sandboxes of one family that the host still lists.
#[derive(Default)]
struct Spawns {
    count: usize,
    last_at: Option<String>,
}

/// The older route, which has no pages.
pub async fn all(
    core: SharedCore,
    State(attempts): State<Arc<Builds>>,
    caller: Who,
) -> Json<Vec<TemplateInfo>> {
    Json(list(&core, &attempts, &caller))
}

pub async fn page(
    core: SharedCore,
    State(attempts): State<Arc<Builds>>,
    caller: Who,
    Query(page): Query<Page>,
) -> Answer<Response> {
    let templates = list(&core, &attempts, &caller).into_iter();
    let paging = Paging { after: page.next_token, limit: page.limit, ..Paging::default() };
    paging.answer(templates.map(|template| (template.id.clone(), template)).collect())
}

pub async fn inspect(
    core: SharedCore,
    State(attempts): State<Arc<Builds>>,
    caller: Who,
    Path(name): Path<String>,
) -> Answer<Json<TemplateInfo>> {
    Ok(Json(find(&core, &attempts, &caller, &name)?))
}

pub async fn builds(
    core: SharedCore,
    State(attempts): State<Arc<Builds>>,
    caller: Who,
    Path(name): Path<String>,
    Query(page): Query<Page>,
    Query(filter): Query<BuildFilter>,
) -> Answer<Response> {
    let mut builds = find(&core, &attempts, &caller, &name)?.builds;
    if let Some(statuses) = filter.statuses {
        let statuses = Vec::from_iter(statuses.split(',')).into();
        let wanted: Vec<BuildState> = serde_json::from_value(statuses).map_err(Error::bad_request)?;
        builds.retain(|build| wanted.contains(&build.status));
    }
    if let Some(tags) = filter.tags {
        let wanted: BTreeSet<_> = tags.split(',').collect();
        builds.retain(|build| build.tags.iter().any(|tag| wanted.contains(tag.as_str())));
    }
    let paging = Paging { after: page.next_token, limit: page.limit, is_descending: true, has_more: false };
    let with_sort_key = |build: BuildInfo| (format!("{}_{}", build.created_at, build.id), build);
    paging.answer(builds.into_iter().map(with_sort_key).collect())
}

/// Lists the caller's own templates and those that all keys share. Snapshots have a listing of their own.
fn list(core: &Core, attempts: &Builds, caller: &Caller) -> Vec<TemplateInfo> {
    let built = core.catalog.all().into_iter().filter(|entry| entry.template.spec.saved.is_none());
    let mut families: BTreeSet<_> = built.map(|entry| family_of(&entry.template.name)).collect();
    // This also drops a shared template that one of the key's own hides.
    families.retain(|family| {
        let callers_name = short_name(caller, family);
        core.catalog.family_for(caller, callers_name).is_ok_and(|meant| meant == *family)
    });
    let spawns = spawns(core, caller);
    let described = families.iter().filter_map(|family| describe(core, attempts, caller, family, &spawns));
    described.map(|template| TemplateInfo { builds: Vec::new(), ..template }).collect()
}

fn find(core: &Core, attempts: &Builds, caller: &Caller, name: &str) -> Result<TemplateInfo> {
    let mut family = core.catalog.family_for(caller, name)?;
    // A template whose first build is not ready yet is not in the catalog.
    if core.catalog.family(&family).is_empty() {
        family = caller.qualify(name);
    }
    match describe(core, attempts, caller, &family, &spawns(core, caller)) {
        Some(template) => Ok(template),
        None => refuse!(NotFound, "there is no template {name:?}"),
    }
}

fn spawns(core: &Core, caller: &Caller) -> BTreeMap<String, Spawns> {
    let mut by_family = BTreeMap::<_, Spawns>::new();
    core.sandboxes.registry.each(|sandbox| {
        if caller.sees(sandbox.owner()) {
            let spawns = by_family.entry(family_of(&sandbox.profile.template)).or_default();
            spawns.count += 1;
            spawns.last_at = spawns.last_at.take().max(Some(sandbox.profile.created_at.clone()));
        }
    });
    by_family
}

/// Returns `None` for a family that has no build.
fn describe(
    core: &Core,
    attempts: &Builds,
    caller: &Caller,
    family: &str,
    spawns: &BTreeMap<String, Spawns>,
) -> Option<TemplateInfo> {
    let entries = core.catalog.family(family);
    let mut builds = ready_builds(&entries);
    for attempt in attempts.unready(caller, family) {
        // A build has its tags a moment before its log says that it has ended.
        if builds.iter().all(|build| build.id != attempt.id) {
            builds.push(attempt);
        }
    }
    builds.sort_by(|a, b| b.created_at.cmp(&a.created_at));
    let newest = builds.first()?;
    let is_ready = |build: &&BuildInfo| build.status == BuildState::Ready;
    let newest_ready = builds.iter().find(is_ready);
    let default_build = builds.iter().filter(is_ready).find(|build| build.is_for_default);
    let main_build = default_build.or(newest_ready).unwrap_or(newest);
    // Unlike `default_build`, this one may be under way, or have failed.
    let newest_for_default = builds.iter().find(|build| build.is_for_default);
    let id = short_name(caller, family).to_owned();
    let spawns = spawns.get(family);
    Some(TemplateInfo {
        names: [id.clone()],
        aliases: [id.clone()],
        id,
        public: owner_of(family).is_none(),
        is_default: entries.iter().any(|entry| entry.declared),
        created_at: builds.last()?.created_at.clone(),
        updated_at: builds.iter().map(|build| &build.updated_at).max()?.clone(),
        created_by: (),
        last_spawned_at: spawns.and_then(|spawns| spawns.last_at.clone()),
        spawn_count: spawns.map_or(0, |spawns| spawns.count),
        build_count: builds.len(),
        build_status: newest_for_default.unwrap_or(newest).status,
        build_id: main_build.id.clone(),
        size: main_build.size.clone(),
        envd_version: envd::VERSION,
        default_build: default_build.cloned(),
        builds,
    })
}

fn ready_builds(entries: &[Entry]) -> Vec<BuildInfo> {
    let mut by_id = BTreeMap::new();
    for entry in entries {
        let record = entry.build();
        let spec = &entry.template.spec;
        let build = by_id.entry(record.id.clone()).or_insert(BuildInfo {
            id: record.id,
            status: BuildState::Ready,
            created_at: record.started_at,
            updated_at: record.finished_at.clone(),
            finished_at: Some(record.finished_at),
            size: Size {
                vcpus: spec.shape.vcpus,
                memory_mib: spec.shape.memory_mib,
                disk_mib: spec.disk_mib,
            },
            envd_version: envd::VERSION,
            tags: Vec::new(),
            is_for_default: false,
        });
        let tag = tag_of(&entry.template.name).unwrap_or(DEFAULT_TAG);
        build.tags.push(tag.into());
        build.tags.sort();
        build.is_for_default |= tag == DEFAULT_TAG;
    }
    by_id.into_values().collect()
}
