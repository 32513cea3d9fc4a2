//! The guards on routes.

use super::extract::{Path, SharedCore, Who};
use super::failure::Answer;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use brood_core::refuse;

#[derive(serde::Deserialize)]
pub struct InSandbox {
    id: String,
}

/// Lets a key reach only its own sandboxes. Another key's sandbox looks just like one that does not exist.
pub async fn owner_only(
    core: SharedCore,
    caller: Who,
    Path(InSandbox { id }): Path<InSandbox>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    if !caller.is_admin() {
        core.sandboxes.registry.get_for(&caller, &id)?;
    }
    Ok(next.run(request).await)
}

pub async fn admins_only(caller: Who, request: Request, next: Next) -> Answer<Response> {
    if !caller.is_admin() {
        refuse!(Forbidden, "{} takes an admin key", request.uri().path());
    }
    Ok(next.run(request).await)
}
