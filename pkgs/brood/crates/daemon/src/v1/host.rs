//! The host as a whole: what it is, whether it is sound, and what happens on it.

use crate::http::{Answer, SharedCore, Who, extract};
use axum::Json;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use brood_api::{Check, Collect, Collected, DiskItem, Event, Host};
use brood_core::host::metrics::MEDIA_TYPE;
use brood_core::upkeep::{checks, readiness, space};
use futures_util::StreamExt;
use std::future::ready;
use std::sync::Arc;

/// Describe the host
#[utoipa::path(get, path = "/v1/host", operation_id = "get_host",
    responses((status = 200, description = "The host", body = Host)))]
pub async fn describe(core: SharedCore) -> Answer<Json<Host>> {
    Ok(Json(readiness::describe(&core)?))
}

/// Boot and restore a guest, and examine the state folder and the configuration
#[utoipa::path(post, path = "/v1/host/checks", operation_id = "check_host",
    responses((status = 200, description = "Each check, passed or not", body = [Check])))]
pub async fn check(core: SharedCore) -> Json<Vec<Check>> {
    Json(checks::run(&core).await)
}

/// List what takes room in the state folder, and what holds it
#[utoipa::path(get, path = "/v1/disk", operation_id = "get_disk_usage",
    responses((status = 200, description = "By kind and name", body = [DiskItem])))]
pub async fn disk(core: SharedCore) -> Answer<Json<Vec<DiskItem>>> {
    Ok(Json(space::disk_usage(&core).await?))
}

/// Remove what nothing holds
#[utoipa::path(post, path = "/v1/gc", operation_id = "collect", request_body = Option<Collect>,
    responses((status = 200, description = "What was removed", body = Collected)))]
pub async fn collect(
    core: SharedCore,
    extract::Body(request, _): extract::Body<Collect>,
) -> Answer<Json<Collected>> {
    Ok(Json(space::collect(&core, request).await?))
}

/// Follow events, from now until the daemon stops
#[utoipa::path(get, path = "/v1/events", operation_id = "follow_events",
    responses((status = 200, description = "One to a line", body = Event, content_type = "application/x-ndjson")))]
pub async fn events(core: SharedCore, caller: Who) -> impl IntoResponse {
    let events = core.host.events.follow().take_until(async move { core.host.stopping.begun().await });
    let is_theirs =
        move |event: &Arc<Event>| ready(caller.sees(event.owner.as_deref()) || event.template.is_none());
    let lines = events.filter(is_theirs).map(|event| serde_json::to_string(&*event).map(|line| line + "\n"));
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines))
}

/// Read the metrics, for Prometheus
#[utoipa::path(get, path = "/v1/metrics", operation_id = "get_metrics",
    responses((status = 200, description = "In OpenMetrics text", content_type = "application/openmetrics-text")))]
pub async fn metrics(core: SharedCore) -> Answer<impl IntoResponse> {
    Ok(([(CONTENT_TYPE, MEDIA_TYPE)], readiness::metrics(&core)?))
}
