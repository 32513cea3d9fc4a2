//! Which requests belong to the protocol, and the refusals that come before any handler.

use super::errors::unsupported;
use crate::http::extract::Path;
use crate::http::{Answer, Failure, SharedCore};
use axum::extract::Request;
use axum::http::{Method, Uri};
use axum::middleware::Next;
use axum::response::Response;
use brood_core::refuse;
use brood_core::sandbox::Status;

/// The first part of each of the protocol's paths.
const ROOTS: [&str; 9] = [
    "sandboxes",
    "templates",
    "snapshots",
    "volumes",
    "secrets",
    "default-templates",
    "v2",
    "v3",
    "unstable",
];

/// Says whether the path is one of the protocol's, even if brood does not serve it.
pub fn has_route(path: &str) -> bool {
    let root = path.split('/').nth(1).unwrap_or_default();
    ROOTS.contains(&root)
}

/// Refuses a request for a sandbox that has ended, because in the protocol such a sandbox does not exist.
pub async fn alive_only(
    core: SharedCore,
    Path(id): Path<String>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    if let Status::Ended(ended) = core.sandbox(&id)?.sandbox().status {
        refuse!(NotFound, "the sandbox {id} has ended: {}", ended.reason);
    }
    Ok(next.run(request).await)
}

/// Names the missing feature, because an SDK's user never sees the route that it called.
pub async fn no_route(method: Method, uri: Uri) -> Failure {
    let path = uri.path();
    let feature = if path.split('/').any(|part| part == "secrets") { "secrets" } else { "this route" };
    unsupported(format_args!("{feature} ({method} {path})")).into()
}
