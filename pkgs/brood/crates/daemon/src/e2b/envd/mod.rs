//! The protocol of envd, E2B's daemon in a sandbox, answered on the host: Connect calls for processes and the file
//! system, and plain HTTP for the bytes of files.

mod access;
mod browsers;
mod connect;
mod disposition;
mod fault;
mod filesystem;
mod form;
mod messages;
mod metadata;
mod process;
mod process_log;
mod protocol;
mod transfer;
mod visit;
mod watch;
mod watchers;

pub use access::Searches;
pub use browsers::for_browsers;
pub use form::Form;
pub use protocol::{FILES, PORT, VERSION, target};
pub use visit::Visit;

use super::errors::unsupported;
use crate::http::Failure;
use axum::Router;
use axum::http::{Method, Uri};
use axum::routing::{get, post};
use protocol::HEALTH;
use std::sync::Arc;

/// Each request must carry two extensions: its [`Visit`], and the sandbox's API key as an `Option`.
pub fn router() -> Router {
    let no_route =
        async |method: Method, uri: Uri| Failure::from(unsupported(format!("{method} {}", uri.path())));
    Router::new()
        .route(HEALTH, get(visit::health))
        .route(FILES, get(transfer::download).post(transfer::upload))
        .route("/process.Process/Start", post(process::start))
        .route("/process.Process/Connect", post(process::connect))
        .route("/process.Process/List", post(process::list))
        .route("/process.Process/Update", post(process::resize))
        .route("/process.Process/SendInput", post(process::send_input))
        .route("/process.Process/StreamInput", post(process::stream_input))
        .route("/process.Process/CloseStdin", post(process::close_stdin))
        .route("/process.Process/SendSignal", post(process::signal))
        .route("/filesystem.Filesystem/Stat", post(filesystem::stat))
        .route("/filesystem.Filesystem/ListDir", post(filesystem::list))
        .route("/filesystem.Filesystem/MakeDir", post(filesystem::make_folder))
        .route("/filesystem.Filesystem/Move", post(filesystem::rename))
        .route("/filesystem.Filesystem/Remove", post(filesystem::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch::stream))
        .route("/filesystem.Filesystem/CreateWatcher", post(watchers::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watchers::poll))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watchers::remove))
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
        .with_state(Arc::<watchers::Watchers>::default())
}
