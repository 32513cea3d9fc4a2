//! The host as a whole: what it is, whether it is sound, and what happens on it.

use super::extract;
use super::{Answer, Shared, Who};
use crate::metrics::MEDIA_TYPE;
use axum::Json;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use brood_api::{Check, Collect, Collected, DiskItem, Event, Host, SandboxState};
use futures_util::StreamExt;
use std::future::ready;
use std::sync::Arc;

/// Describe the host
#[utoipa::path(get, path = "/v1/host", operation_id = "get_host",
    responses((status = 200, description = "The host", body = Host)))]
pub async fn describe(daemon: Shared) -> Answer<Json<Host>> {
    Ok(Json(daemon.describe()?))
}

/// Boot and restore a guest, and examine the state folder and the configuration
#[utoipa::path(post, path = "/v1/host/checks", operation_id = "check_host",
    responses((status = 200, description = "Each check, passed or not", body = [Check])))]
pub async fn check(daemon: Shared) -> Json<Vec<Check>> {
    Json(crate::checks::run(&daemon).await)
}

/// List what takes room in the state folder, and what holds it
#[utoipa::path(get, path = "/v1/disk", operation_id = "get_disk_usage",
    responses((status = 200, description = "By kind and name", body = [DiskItem])))]
pub async fn disk(daemon: Shared) -> Answer<Json<Vec<DiskItem>>> {
    Ok(Json(daemon.disk_usage().await?))
}

/// Remove what nothing holds
#[utoipa::path(post, path = "/v1/gc", operation_id = "collect", request_body = Option<Collect>,
    responses((status = 200, description = "What was removed", body = Collected)))]
pub async fn collect(
    daemon: Shared,
    extract::Body(request, _): extract::Body<Collect>,
) -> Answer<Json<Collected>> {
    Ok(Json(tokio::spawn(daemon.0.collect(request)).await??))
}

/// Follow events, from now until the daemon stops
#[utoipa::path(get, path = "/v1/events", operation_id = "follow_events",
    responses((status = 200, description = "One to a line", body = Event, content_type = "application/x-ndjson")))]
pub async fn events(daemon: Shared, caller: Who) -> impl IntoResponse {
    let events = daemon.launcher.events.follow().take_until(async move { daemon.stopping.begun().await });
    let is_theirs =
        move |event: &Arc<Event>| ready(caller.sees(event.owner.as_deref()) || event.template.is_none());
    let lines = events.filter(is_theirs).map(|event| serde_json::to_string(&*event).map(|line| line + "\n"));
    ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines))
}

/// Read the metrics, for Prometheus
#[utoipa::path(get, path = "/v1/metrics", operation_id = "get_metrics",
    responses((status = 200, description = "In OpenMetrics text", content_type = "application/openmetrics-text")))]
pub async fn metrics(daemon: Shared) -> Answer<impl IntoResponse> {
    let mut paused = 0;
    daemon.sandboxes.each(|it| paused += u64::from(it.state == SandboxState::Paused));
    let text =
        daemon.launcher.events.metrics.render(&daemon.templates.pools(), &daemon.describe()?, paused)?;
    Ok(([(CONTENT_TYPE, MEDIA_TYPE)], text))
}
