//! The E2B protocol, as an adapter over the core that `/v1` uses. `docs/e2b.md` says where the two differ.
//!
//! Its API for sandboxes and templates is here, and takes an API key. [`envd`] is what E2B runs inside each sandbox.

mod builds;
pub mod envd;
mod lifecycle;
mod listing;
mod metrics;
mod network;
mod sandboxes;
mod templates;

pub use builds::UPLOADS;

use crate::api::{Answer, Failure, Shared, extract::Path, owner_only};
use crate::daemon::Daemon;
use crate::error::{coded, refuse};
use crate::keys::Caller;
use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::header::CONTENT_LENGTH;
use axum::http::{Method, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::{delete, get, post, put};
use brood_api::{Error, ErrorCode, MAX_REQUEST};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;

/// What lasts only as long as this daemon.
#[derive(Default)]
pub struct State {
    pub builds: builds::Builds,
    watchers: envd::Watchers,
    searches: envd::Searches,
}

/// Whether the path is one of the protocol's, served or not.
pub fn has_route(path: &str) -> bool {
    let first = path.split('/').nth(1).unwrap_or_default();
    matches!(
        first,
        "sandboxes"
            | "templates"
            | "snapshots"
            | "volumes"
            | "secrets"
            | "default-templates"
            | "v2"
            | "v3"
            | "unstable"
    )
}

/// Each request must carry its [`Caller`], but for those to [`UPLOADS`].
pub fn router(daemon: Arc<Daemon>) -> Router {
    let of_one = Router::new()
        .route("/sandboxes/{id}", get(sandboxes::inspect).delete(sandboxes::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::connect))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(lifecycle::refresh))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/fork", post(lifecycle::fork))
        .route("/sandboxes/{id}/snapshots", post(lifecycle::snapshot))
        .route("/sandboxes/{id}/metrics", get(metrics::measure))
        .route("/sandboxes/{id}/network", put(network::update))
        .route_layer(from_fn_with_state(daemon.clone(), alive_only))
        .route_layer(from_fn_with_state(daemon.clone(), owner_only));
    let sandboxes = of_one.route("/sandboxes/metrics", axum::routing::any(no_route));
    Router::new()
        .route("/sandboxes", post(sandboxes::create).get(listing::running))
        .route("/v2/sandboxes", post(sandboxes::create).get(listing::page))
        .merge(sandboxes.clone())
        .nest("/v2", sandboxes)
        .route("/snapshots", get(templates::snapshots))
        .route("/templates/{name}", delete(templates::remove))
        .route("/templates/tags", axum::routing::any(no_route))
        .route("/templates/aliases/{name}", get(templates::find))
        .route("/v3/templates", post(builds::request))
        .route("/templates/{name}/files/{hash}", get(builds::upload_link))
        .route(&format!("{UPLOADS}{{token}}"), put(builds::upload))
        .route("/v2/templates/{name}/builds/{build}", post(builds::start))
        .route("/templates/{name}/builds/{build}/status", get(builds::status))
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(DefaultBodyLimit::max(MAX_REQUEST))
        .with_state(daemon)
}

/// In the protocol, a sandbox that has ended does not exist.
async fn alive_only(
    daemon: Shared,
    Path(id): Path<String>,
    request: Request,
    next: Next,
) -> Answer<Response> {
    if let Some(reason) = daemon.sandboxes.look(&id, |it| it.end_reason.clone())? {
        refuse!(NotFound, "the sandbox {id} has ended: {reason}");
    }
    Ok(next.run(request).await)
}

async fn no_route(method: Method, uri: Uri) -> Failure {
    let (path, features) = (
        uri.path(),
        [
            ("paused-retention", "a retention for paused sandboxes"),
            ("secrets", "secrets"),
            ("volumes", "the volume API; make volumes with `brood volume create`, and mount them by name"),
            ("tags", "template tags"),
            ("logs", "logs; `brood logs` shows a sandbox's console"),
            ("metrics", "the metrics of several sandboxes at once"),
            ("templates", "describing templates and their builds; use `brood template ls`"),
        ],
    );
    let named = features.into_iter().find(|(word, _)| path.split('/').any(|part| part == *word));
    unsupported(format_args!("{} ({method} {path})", named.map_or("this route", |(_, feature)| feature)))
        .into()
}

fn unsupported(feature: impl std::fmt::Display) -> anyhow::Error {
    coded(ErrorCode::Unsupported, format!("brood does not support {feature}"))
}

/// The fields of a request that we do not know.
#[derive(Default, Serialize, Deserialize)]
struct Others(BTreeMap<String, Value>);

impl Others {
    /// An empty one asks for nothing. Those in `usual` may also have the value that describes brood.
    fn check(&self, usual: &[(&str, Value)]) -> anyhow::Result<()> {
        let asks = |(name, value): &(&String, &Value)| {
            ![json!(null), json!([]), json!({}), json!("")].contains(value)
                && !usual.iter().any(|(known, usual)| known == name && usual == *value)
        };
        match self.0.iter().find(asks) {
            Some((name, Value::Bool(value))) => Err(unsupported(format_args!("`{name}: {value}`"))),
            Some((name, _)) => Err(unsupported(format_args!("`{name}`"))),
            None => Ok(()),
        }
    }
}

/// Gives a failure the protocol's form.
pub fn restate(answer: Response) -> Response {
    let Some(Error { message, .. }) = answer.extensions().get() else { return answer };
    let body = json!({"code": answer.status().as_u16(), "message": message});
    with_body(answer, body.to_string())
}

fn with_body(mut answer: Response, body: impl Into<axum::body::Body>) -> Response {
    answer.headers_mut().remove(CONTENT_LENGTH);
    answer.map(|_| body.into())
}

/// A key's own template or volume, as that key names it.
fn short_name<'a>(caller: &Caller, name: &'a str) -> &'a str {
    name.split_once('@').filter(|(_, owner)| caller.tenant() == Some(owner)).map_or(name, |(own, _)| own)
}

/// A template has one version, which the protocol calls `default`.
fn untagged(name: &str) -> anyhow::Result<&str> {
    match name.split_once(':') {
        None => Ok(name),
        Some((name, "default")) => Ok(name),
        Some(_) => Err(unsupported(format_args!("template tags, as in {name:?}"))),
    }
}

#[test]
fn a_field_that_is_not_understood_is_named_unless_it_asks_for_nothing() {
    let check = |fields| {
        let others: Others = serde_json::from_value(fields).unwrap();
        others.check(&[("memory", json!(true))]).map_err(|error| error.to_string())
    };
    assert_eq!(check(json!({"mcp": null, "rules": {}, "ports": [], "memory": true})), Ok(()));
    assert_eq!(check(json!({"memory": false})).unwrap_err(), "brood does not support `memory: false`");
    assert_eq!(check(json!({"iam": {"token": "secret"}})).unwrap_err(), "brood does not support `iam`");
}
