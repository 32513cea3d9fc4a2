//! The E2B protocol, as an adapter over the core that `/v1` uses. `docs/reference/e2b.md` says where the two differ.
//!
//! The API for sandboxes, templates and volumes is routed here, and takes an API key. [`envd`] answers for the daemon that E2B
//! runs inside each sandbox.

mod builds;
pub mod envd;
mod errors;
pub mod interpreter;
mod killed_logs;
mod lifecycle;
mod listing;
mod logs;
mod messages;
mod metrics;
mod names;
mod network;
mod paging;
mod routing;
mod sandboxes;
mod state;
mod tags;
mod template_listing;
mod templates;
mod unknown_fields;
pub mod volumes;

pub use builds::UPLOADS;
pub use errors::restate;
pub use routing::has_route;

use crate::http::owner_only;
use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn_with_state;
use axum::routing::{get, post, put};
use brood_api::MAX_REQUEST;
use brood_core::Core;
use routing::{alive_only, no_route};
use std::sync::Arc;

/// Each request must carry its caller as an extension, except for those to [`UPLOADS`].
pub fn router(core: Arc<Core>) -> Router {
    let one_sandbox = Router::new()
        .route("/sandboxes/{id}", get(sandboxes::inspect).delete(logs::keep_and_kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::connect))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(lifecycle::refresh))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_retention))
        .route("/sandboxes/{id}/fork", post(lifecycle::fork))
        .route("/sandboxes/{id}/snapshots", post(lifecycle::snapshot))
        .route("/sandboxes/{id}/metrics", get(metrics::history))
        .route("/sandboxes/{id}/network", put(network::update))
        .route_layer(from_fn_with_state(core.clone(), alive_only))
        .route_layer(from_fn_with_state(core.clone(), owner_only));
    let sandboxes = one_sandbox.route("/sandboxes/metrics", get(metrics::latest));
    Router::new()
        .route("/sandboxes", post(sandboxes::create).get(listing::running))
        .route("/v2/sandboxes", post(sandboxes::create).get(listing::page))
        .route("/sandboxes/{id}/logs", get(logs::lines))
        .route("/v2/sandboxes/{id}/logs", get(logs::entries))
        .merge(sandboxes.clone())
        .nest("/v2", sandboxes)
        .route("/snapshots", get(templates::snapshots))
        .route("/templates", get(template_listing::all))
        .route("/v2/templates", get(template_listing::page))
        .route("/templates/{name}", get(template_listing::inspect).delete(templates::remove))
        .route("/v2/templates/{name}", get(template_listing::inspect))
        .route("/templates/{name}/builds", get(template_listing::builds))
        .route("/templates/{name}/tags", get(tags::list))
        .route("/templates/tags", post(tags::assign).delete(tags::remove))
        .route("/templates/aliases/{name}", get(templates::find))
        .route("/v3/templates", post(builds::create))
        .route("/templates/{name}/files/{hash}", get(builds::upload_link))
        .route(&format!("{UPLOADS}{{token}}"), put(builds::upload))
        .route("/v2/templates/{name}/builds/{build}", post(builds::start))
        .route("/templates/{name}/builds/{build}/status", get(builds::status))
        .route("/volumes", post(volumes::create).get(volumes::list))
        .route("/volumes/{name}", get(volumes::inspect).delete(volumes::remove))
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .layer(DefaultBodyLimit::max(MAX_REQUEST))
        .with_state(state::RouterState::new(core))
}
