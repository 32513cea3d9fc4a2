//! Where a client finds envd, and the version that it is told.

use crate::http::Target;
use axum::http::HeaderMap;

/// The SDKs tell from the version what they may ask for. This is the highest that any of them looks for.
pub const VERSION: &str = "0.6.4";
pub const PORT: u16 = 49983;
pub const FILES: &str = "/files";
pub const HEALTH: &str = "/health";

/// Returns the sandbox and port that a request names in its headers, as it must when its host name does not.
pub fn target(headers: &HeaderMap) -> Option<Target> {
    let header = |name| headers.get(name)?.to_str().ok();
    let port = match header("e2b-sandbox-port") {
        Some(port) => port.parse().ok()?,
        None => PORT,
    };
    Some(Target { id: header("e2b-sandbox-id")?.into(), port })
}
