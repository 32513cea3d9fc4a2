//! `POST /v1/templates`. A build is a task of its own, which only the client of a streamed answer cancels by leaving.

use super::extract::Body;
use super::{Answer, Shared, Who};
use crate::build::{Job, shape_of};
use crate::daemon::Daemon;
use crate::error::flatten;
use crate::keys::Caller;
use crate::ledger::Intent;
use crate::progress::Progress;
use crate::templates::Entry;
use crate::{dockerfile, lock, network};
use anyhow::Result;
use axum::Json;
use axum::http::HeaderMap;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use brood_proto::api::{BuildEvent, BuildTemplate, Built, Network};
use brood_proto::zygote::Shape;
use futures_util::{StreamExt, stream};
use std::sync::{Arc, Mutex};

const LINES: &str = "application/x-ndjson";

/// Build a template, or replace the one of that name
#[utoipa::path(post, path = "/v1/templates", operation_id = "build_template", request_body = BuildTemplate,
    responses((status = 200, description = "Its snapshot exists. With `Accept: application/x-ndjson`, its progress instead",
    content((Built = "application/json"), (BuildEvent = "application/x-ndjson")))))]
pub async fn build(
    daemon: Shared,
    caller: Who,
    headers: HeaderMap,
    Body(request, _): Body<BuildTemplate>,
) -> Answer<Response> {
    if !headers.get_all(ACCEPT).iter().any(|value| value.to_str().is_ok_and(|it| it.contains(LINES))) {
        let built = tokio::spawn(carry_out(daemon.0, caller.0, request, Progress::default())).await??;
        return Ok(Json(built).into_response());
    }
    let (progress, mut events) = Progress::followed();
    let task = tokio::spawn(carry_out(daemon.0, caller.0, request, progress));
    let last = stream::once(async {
        match task.await.map_err(Into::into).flatten() {
            Ok(built) => BuildEvent::Built { built: built.into() },
            Err(error) => BuildEvent::Failed { error: flatten(&error) },
        }
    });
    let events = stream::poll_fn(move |context| events.poll_recv(context)).chain(last);
    let lines = events.map(|event| serde_json::to_string(&event).map(|line| line + "\n"));
    Ok(([(CONTENT_TYPE, LINES)], axum::body::Body::from_stream(lines)).into_response())
}

async fn carry_out(
    daemon: Arc<Daemon>,
    caller: Caller,
    mut request: BuildTemplate,
    progress: Progress,
) -> Result<Built> {
    network::check(&request.network, &Network::default(), caller.is_admin())?;
    request.name = request.name.map(|name| caller.qualify(&name));
    let (mut shape, mut reference) = (shape_of(&request), &*request.image);
    if let Some(options) = &request.dockerfile {
        dockerfile::check(&request, options, caller.is_admin())?;
        // Its VMs come one at a time, and before the template's.
        let steps = dockerfile::shape_of(options);
        shape =
            Shape { vcpus: shape.vcpus.max(steps.vcpus), memory_mib: shape.memory_mib.max(steps.memory_mib) };
        reference = options.context.as_deref().unwrap_or_default();
    }
    let upload = daemon.uploads.take(reference)?;
    // The size of the archive or the layers stands in for that of the root disk, which is not known yet.
    let mib = upload.as_ref().map(|(file, _)| file.metadata()).transpose()?.map_or(0, |it| it.len() >> 20);
    // The image's own programs run before the snapshot, in a VM of the template's size.
    let (vcpus, memory_mib) = (shape.vcpus.into(), shape.memory_mib.into());
    let templates = request.name.as_ref().is_none_or(|name| daemon.templates.get(name).is_err()).into();
    let intent = Intent { templates, vcpus, memory_mib, ..Intent::storage(caller.owner(), mib) };
    let estimates = Mutex::new(vec![daemon.reserve(intent)?]);
    let charge = |bytes: u64| {
        daemon.reserve(Intent::storage(caller.owner(), bytes >> 20)).map(|share| lock(&estimates).push(share))
    };
    let admit = |new: &Entry| {
        lock(&estimates).clear();
        daemon.reserve_template(new)
    };
    let job = Job { request, upload, caller: &caller, progress, charge: &charge };
    daemon.templates.build(job, false, admit).await
}
