//! The guards on routes.

use super::extract::Path;
use super::{Answer, Shared, Who};
use crate::error::refuse;
use crate::sandboxes::unknown;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;

#[derive(serde::Deserialize)]
pub struct InSandbox {
    id: String,
}

/// Another key's sandbox looks just like one that does not exist.
pub async fn owner_only(
    daemon: Shared,
    caller: Who,
    Path(InSandbox { id }): Path<InSandbox>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    if !caller.is_admin() && !daemon.sandboxes.look(&id, |it| caller.sees(it.owner.as_deref()))? {
        return Err(unknown(&id).into());
    }
    Ok(next.run(request).await)
}

pub async fn admins_only(caller: Who, request: Request, next: Next) -> Answer<Response> {
    if !caller.is_admin() {
        refuse!(Forbidden, "{} takes an admin key", request.uri().path());
    }
    Ok(next.run(request).await)
}
