//! `POST /v1/templates`. A build is a task of its own, which only the client of a streamed answer cancels by leaving.

use crate::http::extract::Body;
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use brood_api::{BuildEvent, BuildTemplate, Built};
use brood_core::templates::progress::BuildProgress;
use brood_core::templates::requests;
use futures_util::{StreamExt, stream};

const LINES: &str = "application/x-ndjson";

/// Build a template, or replace the one of that name
#[utoipa::path(post, path = "/v1/templates", operation_id = "build_template", request_body = BuildTemplate,
    responses((status = 200, description = "Its snapshot exists. With `Accept: application/x-ndjson`, its progress instead",
    content((Built = "application/json"), (BuildEvent = "application/x-ndjson")))))]
pub async fn build(
    core: SharedCore,
    caller: Who,
    headers: HeaderMap,
    Body(request, _): Body<BuildTemplate>,
) -> Answer<Response> {
    let wants_lines =
        headers.get_all(ACCEPT).iter().any(|value| value.to_str().is_ok_and(|types| types.contains(LINES)));
    if !wants_lines {
        let built =
            requests::build(&core.templates, caller.0, request, None, BuildProgress::default()).await?;
        return Ok(Json(built).into_response());
    }
    let (progress, mut events) = BuildProgress::followed();
    let task = requests::build(&core.templates, caller.0, request, None, progress);
    let last = stream::once(async {
        match task.await {
            Ok(built) => BuildEvent::Built { built: built.into() },
            Err(error) => BuildEvent::Failed { error: brood_api::Error::from(error) },
        }
    });
    let events = stream::poll_fn(move |context| events.poll_recv(context)).chain(last);
    let lines = events.map(|event| serde_json::to_string(&event).map(|line| line + "\n"));
    Ok(([(CONTENT_TYPE, LINES)], axum::body::Body::from_stream(lines)).into_response())
}
