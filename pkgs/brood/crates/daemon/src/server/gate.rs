//! The way in from TCP: what a request is for, and whether it may pass.
//!
//! One for a sandbox, by its host name or its headers, needs a token of that sandbox. One for a volume's files needs a
//! token of that volume. Any other needs an API key, and is for `/v1` or for the E2B protocol by its path.

use super::daemon::Daemon;
use crate::http::gateway::{self, is_for_any_host};
use crate::http::{Answer, Door, Failure, Target, Visitor};
use crate::{e2b, fleet, previews};
use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use brood_api::{ErrorCode, INTERPRETER_PORT};
use brood_core::host::keys::{ActiveKey, Caller, MAX_REQUESTS, MAX_UNREAD_KIB};
use brood_core::host::tokens::Scope;
use brood_core::{Core, Error, refuse};
use bytes::Bytes;
use hyper::body::Body as _;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use std::sync::Arc;
use tokio::sync::OwnedSemaphorePermit;
/// A smaller answer does not count against its key's room for unread ones.
const LARGE_ANSWER_KIB: u64 = 64;

pub struct Gate {
    pub daemon: Arc<Daemon>,
    core: Arc<Core>,
    searches: e2b::envd::Searches,
    v1: Router,
    e2b: Router,
    envd: Router,
    volume_content: Router,
}

impl Gate {
    pub fn new(daemon: Arc<Daemon>, v1: Router) -> Self {
        let core = daemon.core.clone();
        Self {
            e2b: e2b::router(core.clone()),
            envd: e2b::envd::router(),
            volume_content: e2b::volumes::content_router(core.clone()),
            searches: Default::default(),
            daemon,
            core,
            v1,
        }
    }

    pub async fn admit(self: Arc<Self>, mut request: Request, visitor: Arc<Visitor>) -> Response {
        let core = &self.core;
        // HTTP/2 names the host only in the URI.
        if let Some(host) = request.uri().authority().and_then(|authority| authority.as_str().parse().ok()) {
            request.headers_mut().insert(header::HOST, host);
        }
        request.extensions_mut().insert(visitor.clone());
        if visitor.door != Door::Fleet {
            request.headers_mut().remove(gateway::ROUTE_HEADER);
        }
        let named = Target::of(request.headers(), &core.host.settings.now().config.preview_url);
        let target = named.or_else(|| e2b::envd::target(request.headers()));
        match (target.map(Target::clipped), request.uri().path()) {
            (Some(target), _) if target.port == INTERPRETER_PORT => {
                let answering = |request| async {
                    let answer = self.interpret(&target.id, request, &visitor).await.into_response();
                    e2b::envd::Form::Http.restate(core, Some(&target.id), answer)
                };
                e2b::envd::for_browsers(request, answering).await
            }
            (Some(target), _) if target.port != e2b::envd::PORT => {
                self.preview(target, request, &visitor).await.into_response()
            }
            (Some(target), _) => {
                e2b::envd::for_browsers(request, |request| self.visit(Some(target.id), request, &visitor))
                    .await
            }
            (None, fleet::HEALTH) if visitor.door == Door::Fleet => StatusCode::NO_CONTENT.into_response(),
            (None, e2b::envd::FILES) if is_for_any_host(request.headers()) => {
                let why = "a signed URL on a plain address does not say which sandbox it is for, so a gateway cannot find its host; use E2B_DOMAIN";
                e2b::restate(Failure::from(Error::new(ErrorCode::LocalToHost, why)).into_response())
            }
            (None, e2b::envd::FILES) => {
                e2b::envd::for_browsers(request, |request| self.visit(None, request, &visitor)).await
            }
            (None, path) if path.starts_with(e2b::UPLOADS) => e2b::restate(call(&self.e2b, request).await),
            (None, path) if path.starts_with(e2b::volumes::CONTENT) => {
                e2b::volumes::restate_content(self.with_volume_token(request, &visitor).await.into_response())
            }
            (None, path) if e2b::has_route(path) => {
                e2b::restate(self.with_key(&self.e2b, request, &visitor).await.into_response())
            }
            (None, _) => self.with_key(&self.v1, request, &visitor).await.into_response(),
        }
    }

    /// Serves a preview. The connection counts against the sandbox's key only once a request of it has passed.
    async fn preview(&self, target: Target, request: Request, visitor: &Visitor) -> Answer<Response> {
        let key = self.core.owner_key(&target.id);
        let version = request.version();
        let earns_trust = self.earns_trust(visitor, &target.id, request.headers()).await;
        let answer = previews::serve(&self.core, target, request).await?;
        if let Some(key) = key {
            visitor.note(&key, version)?;
        }
        if earns_trust {
            visitor.trust();
        }
        Ok(answer)
    }

    /// Whether a connection that is not trusted yet shows the sandbox's access token. Some requests pass without it.
    async fn earns_trust(&self, visitor: &Visitor, id: &str, headers: &HeaderMap) -> bool {
        if visitor.is_trusted() {
            return false;
        }
        let Some(token) = headers.get("x-access-token") else { return false };
        let signer = self.core.signer_for(id).await;
        signer.is_ok_and(|signer| signer.accepts(Scope::Envd, id, token.as_bytes()))
    }

    async fn with_key(&self, router: &Router, mut request: Request, visitor: &Visitor) -> Answer<Response> {
        let key = self.authenticate(request.headers())?;
        visitor.note(&key, request.version())?;
        visitor.trust();
        request.extensions_mut().insert(Caller::Key(key.clone()));
        let method = request.method();
        let path = request.uri().path();
        let is_for_any_host = is_for_any_host(request.headers());
        if visitor.door != Door::Fleet {
            fleet::check_name(&self.core, request.headers())?;
        }
        if is_for_any_host {
            fleet::check_route(&self.core, method, path)?;
        }
        let may_go_elsewhere = is_for_any_host && fleet::is_create(method, path);
        if is_for_any_host && let Some(identity) = self.daemon.certificates().fleet.clone() {
            request.extensions_mut().insert(fleet::other_hosts(self.core.clone(), identity));
        }
        let mut answer = charge(Some(&key), call(router, request)).await?;
        if may_go_elsewhere {
            fleet::mark_refusal(&mut answer);
        }
        Ok(answer)
    }

    /// Serves a request for a sandbox's code interpreter.
    async fn interpret(&self, id: &str, request: Request, visitor: &Visitor) -> Answer<Response> {
        let (head, body) = request.into_parts();
        e2b::interpreter::admit(&self.core, id, &head).await?;
        let key = self.core.owner_key(id);
        if let Some(key) = &key {
            visitor.note(key, head.version)?;
        }
        if self.earns_trust(visitor, id, &head.headers).await {
            visitor.trust();
        }
        let answering = async {
            let answer = e2b::interpreter::serve(&self.core, id, Request::from_parts(head, body)).await;
            answer.map_err(Failure::from).into_response()
        };
        charge(key.as_deref(), answering).await
    }

    async fn with_volume_token(&self, request: Request, visitor: &Visitor) -> Answer<Response> {
        let (mut head, body) = request.into_parts();
        let (key, grant) = e2b::volumes::admit(&self.core, &head).await?;
        visitor.note(&key, head.version)?;
        visitor.trust();
        head.extensions.insert(grant);
        charge(Some(&key), call(&self.volume_content, Request::from_parts(head, body))).await
    }

    /// Serves a request of the envd protocol. It has no `id` if it is for a signed URL on a plain address.
    async fn visit(&self, id: Option<String>, request: Request, visitor: &Visitor) -> Response {
        let core = &self.core;
        let (mut head, body) = request.into_parts();
        let form = e2b::envd::Form::of(&head);
        let visit = match e2b::envd::Visit::admit(core, &self.searches, id.clone(), &head).await {
            Ok(visit) => visit,
            Err(error) => return form.restate(core, id.as_deref(), Failure::from(error).into_response()),
        };
        let key = core.owner_key(&visit.id);
        if let Some(key) = &key
            && let Err(refusal) = visitor.note(key, head.version)
        {
            return form.restate(core, id.as_deref(), refusal.into_response());
        }
        if self.earns_trust(visitor, &visit.id, &head.headers).await {
            visitor.trust();
        }
        head.extensions.insert(visit.clone());
        head.extensions.insert(key.clone());
        let answer = charge(key.as_deref(), call(&self.envd, Request::from_parts(head, body))).await;
        form.restate(core, Some(&visit.id), answer.into_response())
    }

    fn authenticate(&self, headers: &HeaderMap) -> Answer<Arc<ActiveKey>> {
        let bearer =
            headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer = bearer
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
            .map(|(_, key)| key.trim_ascii());
        // An E2B SDK may send a token of that service's as well.
        let given = [bearer, headers.get("x-api-key").map(|value| value.as_bytes())];
        if given == [None; 2] {
            refuse!(
                Unauthorized,
                "the request has no API key; send `Authorization: Bearer KEY`, or set BROOD_API_KEY"
            );
        }
        match given.into_iter().flatten().find_map(|secret| self.core.host.keys.authenticate(secret)) {
            Some(key) => Ok(key),
            None => refuse!(Unauthorized, "the API key is wrong, or has been revoked"),
        }
    }
}

async fn call(router: &Router, request: Request) -> Response {
    TowerToHyperService::new(router.clone()).call(request).await.into_response()
}

/// Counts a request against its key until it is answered, and a large answer until it has gone out. Streams have
/// back-pressure instead.
async fn charge(key: Option<&ActiveKey>, answering: impl Future<Output = Response>) -> Answer<Response> {
    struct Charged {
        bytes: Bytes,
        _room: OwnedSemaphorePermit,
    }
    impl AsRef<[u8]> for Charged {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    let Ok(_place) = key.map(|key| key.requests.try_acquire()).transpose() else {
        refuse!(OverQuota, "{MAX_REQUESTS} of the key's requests are waiting for their answers");
    };
    let answer = answering.await;
    let kib = answer.body().size_hint().exact().unwrap_or(0) >> 10;
    let Some(key) = key else { return Ok(answer) };
    if kib < LARGE_ANSWER_KIB {
        return Ok(answer);
    }
    let Ok(_room) = key.unread_room.clone().try_acquire_many_owned(kib.try_into()?) else {
        refuse!(OverQuota, "the key's clients have left {} MiB of answers unread", MAX_UNREAD_KIB >> 10);
    };
    let (head, body) = answer.into_parts();
    let bytes = axum::body::to_bytes(body, usize::MAX).await.map_err(Error::internal)?;
    Ok(Response::from_parts(head, Bytes::from_owner(Charged { bytes, _room }).into()))
}
