//! `/v1/templates`, with the uploads that they are built from and the pools that they have.

use crate::http::extract::{Body, Path, chunks};
use crate::http::gateway::is_for_any_host;
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use brood_api::{Pool, SetPool, Template, Upload};
use brood_core::Core;
use brood_core::state::names::owner_of;
use brood_core::templates::{Entry, requests};

/// Describes a template with its last error. A declared one goes on serving when its next version cannot be built.
fn describe(core: &Core, entry: &Entry) -> Template {
    let template = entry.describe();
    Template { last_error: core.declared.failure(&template.name).or(template.last_error), ..template }
}

/// List templates
#[utoipa::path(get, path = "/v1/templates", operation_id = "list_templates",
    responses((status = 200, description = "By name", body = [Template])))]
pub async fn list(core: SharedCore, caller: Who, headers: HeaderMap) -> Json<Vec<Template>> {
    let is_visible = |entry: &&Entry| {
        (entry.declared || !is_for_any_host(&headers))
            && owner_of(&entry.template.name).is_none_or(|owner| caller.sees(Some(owner)))
    };
    Json(core.catalog.all().iter().filter(is_visible).map(|entry| describe(&core, entry)).collect())
}

/// Describe a template
#[utoipa::path(get, path = "/v1/templates/{name}", operation_id = "get_template", params(("name" = String, Path)),
    responses((status = 200, description = "The template", body = Template)))]
pub async fn inspect(core: SharedCore, caller: Who, Path(name): Path<String>) -> Answer<Json<Template>> {
    Ok(Json(describe(&core, &core.catalog.get_for(&caller, &name)?)))
}

/// Remove a template and its pool
#[utoipa::path(delete, path = "/v1/templates/{name}", operation_id = "delete_template", params(("name" = String, Path)),
    responses((status = 204, description = "It is gone, and its sandboxes run on")))]
pub async fn remove(core: SharedCore, caller: Who, Path(name): Path<String>) -> Answer<StatusCode> {
    requests::remove(&core.templates, &caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Send an OCI or Docker archive, to build a template from
#[utoipa::path(post, path = "/v1/uploads", operation_id = "upload_image",
    request_body(description = "The archive, up to 32 GiB", content(("application/octet-stream"))),
    responses((status = 201, description = "It is stored", body = Upload)))]
pub async fn upload(
    core: SharedCore,
    caller: Who,
    body: axum::body::Body,
) -> Answer<(StatusCode, Json<Upload>)> {
    let image = core.templates.uploads.receive(chunks(body), caller.tenant()).await?;
    Ok((StatusCode::CREATED, Json(Upload { image })))
}

/// List pools
#[utoipa::path(get, path = "/v1/pools", operation_id = "list_pools",
    responses((status = 200, description = "By template", body = [Pool])))]
pub async fn pools(core: SharedCore) -> Json<Vec<Pool>> {
    Json(core.pools.describe_all(&core.catalog.all()))
}

/// Set the size of a template's pool
#[utoipa::path(put, path = "/v1/pools/{name}", params(("name" = String, Path)), request_body = SetPool,
    responses((status = 200, description = "It fills or shrinks in the background", body = Pool)))]
pub async fn set_pool(
    core: SharedCore,
    Path(name): Path<String>,
    Body(sizes, _): Body<SetPool>,
) -> Answer<Json<Pool>> {
    let (template, sizes) = requests::set_pool(&core.templates, name, sizes).await?;
    Ok(Json(core.pools.describe(&template, sizes)))
}
