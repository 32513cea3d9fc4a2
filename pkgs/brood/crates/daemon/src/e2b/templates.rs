//! Finding and removing templates, and listing those that are snapshots of sandboxes.

use super::messages::templates::{FoundTemplate, SnapshotFilter, SnapshotInfo};
use super::names::{short_name, untagged};
use super::paging::Paging;
use crate::http::extract::{Path, Query};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use brood_core::state::names::owner_of;
use brood_core::templates::requests;

pub async fn snapshots(
    core: SharedCore,
    caller: Who,
    Query(filter): Query<SnapshotFilter>,
) -> Answer<Response> {
    let wanted_name = filter.name.as_deref().map(untagged).transpose()?;
    let mut snapshots = Vec::new();
    for entry in core.catalog.all() {
        let template = entry.template;
        let name = short_name(&caller, &template.name);
        let sandbox = template.origin.strip_prefix("sandbox:");
        let is_listed = template.spec.saved.is_some()
            && caller.sees(owner_of(&template.name))
            && wanted_name.is_none_or(|wanted| wanted == name)
            && filter.sandbox.as_deref().is_none_or(|wanted| sandbox == Some(wanted));
        if is_listed {
            snapshots.push((template.name.clone(), SnapshotInfo::named(name)));
        }
    }
    let paging = Paging { after: filter.next_token, limit: filter.limit, ..Paging::default() };
    paging.answer(snapshots)
}

pub async fn find(core: SharedCore, caller: Who, Path(name): Path<String>) -> Answer<Json<FoundTemplate>> {
    let name = core.catalog.name_for(&caller, untagged(&name)?)?;
    core.catalog.get(&name)?;
    Ok(Json(FoundTemplate { name: short_name(&caller, &name).into(), public: owner_of(&name).is_none() }))
}

pub async fn remove(core: SharedCore, caller: Who, Path(name): Path<String>) -> Answer<StatusCode> {
    requests::remove(&core.templates, &caller, untagged(&name)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
