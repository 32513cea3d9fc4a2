//! The protocol of envd, E2B's daemon in a sandbox, answered on the host: Connect calls for processes and the file
//! system, and plain HTTP for the bytes of files.

mod access;
mod connect;
mod fault;
mod filesystem;
mod process;
mod transfer;
mod watch;

pub use access::Searches;
pub use fault::Form;
pub use watch::Watchers;

use super::unsupported;
use crate::api::{Answer, Failure};
use crate::daemon::Daemon;
use crate::previews::Target;
use crate::tasks::Job;
use anyhow::Result;
use axum::extract::Request;
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_REQUEST_HEADERS,
};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use brood_wire::command::Spec;
use brood_wire::task::Task;
use std::sync::Arc;

/// The SDKs tell from it what they may ask for. The next feature that they know, in 0.6.2, is metadata on files.
pub const VERSION: &str = "0.5.7";
pub const PORT: u16 = 49983;
pub const FILES: &str = "/files";
const HEALTH: &str = "/health";

/// A request's sandbox, and the user that it acts as.
#[derive(Clone)]
pub struct Visit {
    pub daemon: Arc<Daemon>,
    pub id: String,
    pub user: Option<String>,
}

/// The sandbox and port that a request on a plain address names.
pub fn target(headers: &HeaderMap) -> Option<Target> {
    let text = |name| headers.get(name)?.to_str().ok();
    let port = text("e2b-sandbox-port").map_or(Some(PORT), |port| port.parse().ok())?;
    Some(Target { id: text("e2b-sandbox-id")?.into(), port })
}

/// Each request must carry its [`Visit`], and the sandbox's key as an `Option`.
pub fn router() -> Router {
    let no_route =
        async |method: Method, uri: Uri| Failure::from(unsupported(format!("{method} {}", uri.path())));
    Router::new()
        .route(HEALTH, get(health))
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
        .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::poll))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove))
        .fallback(no_route)
        .method_not_allowed_fallback(no_route)
}

/// A page of any origin may call, since only a token or a signature lets a request pass, and never a cookie.
pub async fn for_browsers<F: Future<Output = Response>>(
    request: Request,
    serve: impl FnOnce(Request) -> F,
) -> Response {
    let mut answer = match request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS).cloned() {
        wanted if request.method() == Method::OPTIONS => {
            (StatusCode::NO_CONTENT, wanted.map(|it| [(ACCESS_CONTROL_ALLOW_HEADERS, it)]), ())
                .into_response()
        }
        _ => serve(request).await,
    };
    answer.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    answer
}

/// It wakes no sandbox, since the SDKs ask it to learn why a request failed.
async fn health(visit: Extension<Visit>) -> Answer<StatusCode> {
    visit.daemon.sandboxes.line(&visit.id)?;
    Ok(StatusCode::NO_CONTENT)
}

/// For a task, whose relative paths start at the user's home.
fn from_home(path: &str) -> Result<String> {
    crate::tasks::checked(match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => format!(".{rest}"),
        _ if path.is_empty() => ".".into(),
        _ => path.into(),
    })
}

impl Visit {
    pub async fn start(&self, task: Task) -> Result<Job> {
        let line = self.daemon.awake(&self.id).await?;
        let spec = self.daemon.sandboxes.defaults(&self.id).await?.task(task, self.user.clone())?;
        Job::of(line, Spec { login: true, workdir: String::new(), create_workdir: false, ..spec }).await
    }
}
