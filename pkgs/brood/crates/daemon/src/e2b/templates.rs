//! Finding and removing templates, and listing those that are snapshots of sandboxes.

use super::builds::Builds;
use super::messages::templates::{FoundTemplate, SnapshotFilter, SnapshotInfo};
use super::names::{is_meant_by, short_name, template_id};
use super::paging::Paging;
use crate::http::extract::{Path, Query};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use brood_core::state::names::{family_of, owner_of, tag_of};
use brood_core::templates::{requests, tags};
use std::sync::Arc;

pub async fn snapshots(
    core: SharedCore,
    caller: Who,
    Query(filter): Query<SnapshotFilter>,
) -> Answer<Response> {
    let mut snapshots = Vec::new();
    for entry in core.catalog.all() {
        let template = entry.template;
        let name = short_name(&caller, &template.name);
        let sandbox = template.origin.strip_prefix("sandbox:");
        let is_listed = template.spec.saved.is_some()
            && caller.sees(owner_of(&template.name))
            && filter.name.as_deref().is_none_or(|wanted| is_meant_by(wanted, &caller, &template.name))
            && filter.sandbox.as_deref().is_none_or(|wanted| sandbox == Some(wanted));
        if is_listed {
            snapshots.push((template.name.clone(), SnapshotInfo::named(name)));
        }
    }
    let paging = Paging { after: filter.next_token, limit: filter.limit, ..Paging::default() };
    paging.answer(snapshots)
}

/// A name without a tag exists as long as any of its tags does.
pub async fn find(core: SharedCore, caller: Who, Path(name): Path<String>) -> Answer<Json<FoundTemplate>> {
    let family = core.catalog.family_for(&caller, &family_of(&name))?;
    let any_tag = core.catalog.family(&family).pop().filter(|_| tag_of(&name).is_none());
    let found = any_tag.map_or_else(|| core.catalog.get_for(&caller, &name), Ok)?.template;
    Ok(Json(FoundTemplate {
        name: template_id(&caller, &found.name),
        public: owner_of(&found.name).is_none(),
    }))
}

/// A name without a tag takes all its built tags with it, unless it is a snapshot.
pub async fn remove(
    core: SharedCore,
    State(builds): State<Arc<Builds>>,
    caller: Who,
    Path(name): Path<String>,
) -> Answer<StatusCode> {
    if tag_of(&name).is_some() {
        requests::remove(&core.templates, &caller, &name).await?;
    } else {
        tags::remove_family(&core.templates, &caller, &name).await?;
        builds.forget_failures(&caller, &name);
    }
    Ok(StatusCode::NO_CONTENT)
}
