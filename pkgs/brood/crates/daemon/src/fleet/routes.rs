//! Which requests a host serves for a gateway, and which of its refusals the gateway may take elsewhere.

use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::Response;
use brood_api::{ErrorCode, HOST_HEADER, REFUSAL_HEADER};
use brood_core::upkeep::readiness::NAME_THE_HOST;
use brood_core::{Core, Error, Result, refuse};

/// The route of a gateway's health check, which takes no API key.
pub const HEALTH: &str = "/fleet/health";
const CREATES: [&str; 5] = ["/v1/sandboxes", "/v1/run", "/v1/code", "/sandboxes", "/v2/sandboxes"];

/// Refuses a request that names another host and that no gateway has seen. One that was meant for another host must not
/// drain this one, say.
pub fn check_name(core: &Core, headers: &HeaderMap) -> Result<()> {
    let is_ours =
        |name| core.host.settings.now().config.fleet.as_ref().is_some_and(|fleet| fleet.name == name);
    match headers.get(HOST_HEADER).map(|name| name.to_str().unwrap_or_default()) {
        Some(name) if !is_ours(name) => refuse!(BadRequest, "this is no gateway, and not the host {name:?}"),
        _ => Ok(()),
    }
}

/// Refuses a request that is for any host, unless each host would serve its route the same.
pub fn check_route(core: &Core, method: &Method, path: &str) -> Result<()> {
    let is_declared = |name: &str| core.host.settings.now().config.templates.contains_key(name);
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["v1", "run" | "code"] | ["v1" | "v2", "sandboxes", ..] | ["sandboxes", ..] => Ok(()),
        ["v1", "templates"] if method == Method::GET => Ok(()),
        ["v1", "templates", name] | ["templates", "aliases", name]
            if method == Method::GET
                && is_declared(&percent_encoding::percent_decode_str(name).decode_utf8_lossy()) =>
        {
            Ok(())
        }
        _ => refuse!(LocalToHost, "{method} {path} concerns one host, and this is a fleet; {NAME_THE_HOST}"),
    }
}

pub fn is_create(method: &Method, path: &str) -> bool {
    method == Method::POST && CREATES.contains(&path)
}

/// Marks the answer to a create that started nothing, and that another host might carry out. HAProxy can try again only
/// by the status, and 425 is one that means nothing else here. It puts back the usual one.
pub fn mark_refusal(answer: &mut Response) {
    use ErrorCode::{AtCapacity, Draining, KvmUnusable, NotReady};
    if let Some(Error { code: code @ (AtCapacity | Draining | KvmUnusable | NotReady), .. }) =
        answer.extensions().get()
        && let Ok(code) = code.to_string().parse()
    {
        *answer.status_mut() = StatusCode::TOO_EARLY;
        answer.headers_mut().insert(REFUSAL_HEADER, code);
    }
}
