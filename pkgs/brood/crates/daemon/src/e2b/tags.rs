//! Giving, listing and removing a template's tags.

use super::messages::tags::{AssignTags, AssignedTags, RemoveTags, TagInfo};
use crate::http::extract::{Body, Path};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::http::StatusCode;
use brood_core::refuse;
use brood_core::state::names::{DEFAULT_TAG, tag_of};
use brood_core::templates::{Entry, tags};

pub async fn assign(
    core: SharedCore,
    caller: Who,
    Body(request, _): Body<AssignTags>,
) -> Answer<(StatusCode, Json<AssignedTags>)> {
    request.unknown.check()?;
    let build_id = tags::assign(&core.templates, &caller, &request.target, &request.tags).await?;
    Ok((StatusCode::CREATED, Json(AssignedTags { build_id, tags: request.tags })))
}

pub async fn remove(core: SharedCore, caller: Who, Body(request, _): Body<RemoveTags>) -> Answer<StatusCode> {
    request.unknown.check()?;
    tags::remove(&core.templates, &caller, &request.name, &request.tags).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn list(core: SharedCore, caller: Who, Path(name): Path<String>) -> Answer<Json<Vec<TagInfo>>> {
    let describe = |entry: &Entry| {
        let build = entry.build();
        let tag = tag_of(&entry.template.name).unwrap_or(DEFAULT_TAG).into();
        TagInfo { tag, build_id: build.id, created_at: build.named_at }
    };
    let family = core.catalog.family_for(&caller, &name)?;
    let mut tags: Vec<_> = core.catalog.family(&family).iter().map(describe).collect();
    if tags.is_empty() {
        refuse!(NotFound, "there is no template {name:?}");
    }
    tags.sort_by(|a, b| a.tag.cmp(&b.tag));
    Ok(Json(tags))
}
