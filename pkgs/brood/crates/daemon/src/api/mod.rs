//! `/v1`: the routes, and the OpenAPI description that is generated from them.

mod answer;
mod commands;
mod extract;
mod host;
mod sandboxes;
mod templates;

use crate::daemon::Daemon;
use crate::error::{coded, flatten};
use axum::extract::DefaultBodyLimit;
use axum::http::{Method, StatusCode, Uri, header::RETRY_AFTER};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use brood_proto::api::{self, ErrorCode};
use std::sync::Arc;
use utoipa::OpenApi;

type Shared = axum::extract::State<Arc<Daemon>>;
type Answer<T> = Result<T, Failure>;

pub fn router(daemon: Arc<Daemon>) -> Router {
    Router::new()
        .route("/v1/run", post(commands::run))
        .route("/v1/sandboxes", post(sandboxes::create).get(sandboxes::list))
        .route("/v1/sandboxes/{id}", get(sandboxes::inspect).delete(sandboxes::remove))
        .route("/v1/sandboxes/{id}/logs", get(sandboxes::logs))
        .route("/v1/sandboxes/{id}/timeout", put(sandboxes::set_timeout))
        .route("/v1/sandboxes/{id}/usage", get(sandboxes::usage))
        .route("/v1/sandboxes/{id}/exec", post(commands::exec))
        .route("/v1/sandboxes/{id}/commands/{command}/output", get(commands::resume))
        .route("/v1/sandboxes/{id}/commands/{command}/stdin", post(commands::stdin))
        .route("/v1/sandboxes/{id}/commands/{command}/signal", post(commands::signal))
        .route("/v1/templates", post(templates::build).get(templates::list))
        .route("/v1/templates/{name}", get(templates::inspect).delete(templates::remove))
        .route("/v1/uploads", post(templates::upload))
        .route("/v1/pools", get(templates::pools))
        .route("/v1/pools/{name}", put(templates::set_pool))
        .route("/v1/host", get(host::describe))
        .route("/v1/host/checks", post(host::check))
        .route("/v1/events", get(host::events))
        .route("/v1/metrics", get(host::metrics))
        .fallback(no_route)
        .method_not_allowed_fallback(async |method, uri| {
            (StatusCode::METHOD_NOT_ALLOWED, no_route(method, uri).await)
        })
        .layer(DefaultBodyLimit::max(api::MAX_REQUEST))
        .with_state(daemon)
}

/// All that the metrics socket serves.
pub fn metrics_router(daemon: Arc<Daemon>) -> Router {
    Router::new().route("/metrics", get(host::metrics)).fallback(no_route).with_state(daemon)
}

/// Answers every request with `why`.
pub fn refuse_all(why: String) -> Router {
    let error = api::Error::new(ErrorCode::Internal, why);
    // It reads the body first, so that the client is not cut off while it still writes.
    Router::new().fallback(async move |_: bytes::Bytes| (StatusCode::SERVICE_UNAVAILABLE, Json(error)))
}

pub fn description() -> utoipa::openapi::OpenApi {
    #[derive(OpenApi)]
    #[openapi(
        info(title = "brood", description = "Served on the unix socket /run/brood/api.sock."),
        paths(
            commands::run,
            commands::exec,
            commands::resume,
            commands::stdin,
            commands::signal,
            sandboxes::create,
            sandboxes::list,
            sandboxes::inspect,
            sandboxes::remove,
            sandboxes::logs,
            sandboxes::set_timeout,
            sandboxes::usage,
            templates::build,
            templates::list,
            templates::inspect,
            templates::remove,
            templates::upload,
            templates::pools,
            templates::set_pool,
            host::describe,
            host::check,
            host::events,
            host::metrics,
        ),
        components(schemas(api::Started, api::Error))
    )]
    struct Routes;

    use utoipa::openapi::{Content, Ref, ResponseBuilder};
    let error = Content::new(Some(Ref::from_schema_name("Error")));
    let failure = ResponseBuilder::new().description("A failure").content("application/json", error).build();
    let mut description = Routes::openapi();
    description.info.license = None;
    for path in description.paths.paths.values_mut() {
        for operation in
            [&mut path.get, &mut path.post, &mut path.put, &mut path.delete].into_iter().flatten()
        {
            operation.responses.responses.insert("default".into(), failure.clone().into());
        }
    }
    description
}

async fn no_route(method: Method, uri: Uri) -> Failure {
    Failure(coded(ErrorCode::NotFound, format!("there is no route {method} {}", uri.path())))
}

pub struct Failure(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let error = flatten(&self.0);
        let status = match error.code {
            ErrorCode::BadRequest => StatusCode::BAD_REQUEST,
            ErrorCode::NotFound => StatusCode::NOT_FOUND,
            ErrorCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorCode::ImageUnreadable | ErrorCode::BadImage => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorCode::GuestFailed | ErrorCode::Declared | ErrorCode::KeyInUse => StatusCode::CONFLICT,
            ErrorCode::AtCapacity => {
                return (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")], Json(error)).into_response();
            }
            ErrorCode::NotReady | ErrorCode::Restarting | ErrorCode::BadSnapshot | ErrorCode::KvmUnusable => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            ErrorCode::Internal => {
                tracing::error!("{}", error.message);
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        (status, Json(error)).into_response()
    }
}

#[test]
fn the_checked_in_description_is_current() {
    let generated = description().to_pretty_json().unwrap() + "\n";
    assert!(
        generated == include_str!("../../../../openapi.json"),
        "run: brood-daemon openapi > openapi.json"
    );
}
