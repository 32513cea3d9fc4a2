//! The way in from TCP, and the guards on routes.

use super::extract::Path;
use super::{Answer, Failure, Shared, Who};
use crate::daemon::Daemon;
use crate::error::refuse;
use crate::keys::{Caller, MAX_UNREAD_KIB};
use crate::previews::{self, Target};
use crate::sandboxes::unknown;
use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderMap, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use hyper::body::Body as _;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, watch};

/// A request for a preview's host name goes to its sandbox. Any other needs a key, which `last` is told of.
pub async fn admit(
    daemon: Arc<Daemon>,
    router: Router,
    mut request: Request,
    last: &watch::Sender<Caller>,
) -> Response {
    if let Some(target) = Target::of(request.headers(), &daemon.launcher.settings.now().config.preview_url) {
        return previews::serve(&daemon, target, request).await.map_err(Failure::from).into_response();
    }
    match authenticate(&daemon, request.headers()) {
        Ok(caller) => {
            last.send_replace(caller.clone());
            request.extensions_mut().insert(caller.clone());
            let answer = TowerToHyperService::new(router).call(request).await.into_response();
            charge(&caller, answer).await.into_response()
        }
        Err(failure) => failure.into_response(),
    }
}

/// Counts a large answer against its key until it has gone out. Streams have back-pressure instead.
async fn charge(caller: &Caller, answer: Response) -> Answer<Response> {
    struct Charged {
        bytes: Bytes,
        _room: OwnedSemaphorePermit,
    }
    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    let kib = answer.body().size_hint().exact().unwrap_or(0) >> 10;
    let (Caller::Key(key), 64..) = (caller, kib) else { return Ok(answer) };
    let Ok(_room) = key.unread_room.clone().try_acquire_many_owned(kib.try_into()?) else {
        refuse!(OverQuota, "the key's clients have left {} MiB of answers unread", MAX_UNREAD_KIB >> 10);
    };
    let (head, body) = answer.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await?;
    Ok(Response::from_parts(head, Bytes::from_owner(Charged { bytes, _room }).into()))
}

fn authenticate(daemon: &Daemon, headers: &HeaderMap) -> Answer<Caller> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key.trim_ascii());
    let Some(secret) = bearer.or_else(|| Some(headers.get("x-api-key")?.as_bytes())) else {
        refuse!(
            Unauthorized,
            "the request has no API key; send `Authorization: Bearer KEY`, or set BROOD_API_KEY"
        );
    };
    match daemon.keys.authenticate(secret) {
        Some(caller) => Ok(caller),
        None => refuse!(Unauthorized, "the API key is wrong, or has been revoked"),
    }
}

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
