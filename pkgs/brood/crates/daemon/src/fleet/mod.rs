//! A host behind gateways. They and the other hosts come in on the sockets named `fleet`, with certificates.
//!
//! A gateway finds the host of a sandbox from its id. Where it had to choose one itself, it says so in a header, and
//! the host then serves only what any other would serve the same.

mod peers;
mod tls;

pub use peers::Peers;
pub use tls::{Identity, WEIGHT_PROTOCOL};

use crate::daemon::Daemon;
use crate::error::refuse;
use crate::keys::Caller;
use crate::label::Key;
use anyhow::Result;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::Response;
use brood_api::{CreateSandbox, Error, ErrorCode, HOST_HEADER, REFUSAL_HEADER};

/// It takes no API key.
pub const HEALTH: &str = "/fleet/health";
pub const ROUTE_HEADER: &str = "brood-route";
const CREATES: [&str; 4] = ["/v1/sandboxes", "/v1/run", "/sandboxes", "/v2/sandboxes"];
const ADVICE: &str = "name the host with `brood --on NAME`, or in the header Brood-Host";

/// Whether a gateway chose this host, and might as well have chosen another.
pub fn is_for_any_host(headers: &HeaderMap) -> bool {
    headers.contains_key(ROUTE_HEADER)
}

/// For a request that no gateway has seen. One that was meant for another host must not drain this one, say.
pub fn check_name(daemon: &Daemon, headers: &HeaderMap) -> Result<()> {
    let is_ours =
        |name| daemon.launcher.settings.now().config.fleet.as_ref().is_some_and(|it| it.name == name);
    match headers.get(HOST_HEADER).map(|name| name.to_str().unwrap_or_default()) {
        Some(name) if !is_ours(name) => refuse!(BadRequest, "this is no gateway, and not the host {name:?}"),
        _ => Ok(()),
    }
}

/// For a request that is for any host.
pub fn check_route(daemon: &Daemon, method: &Method, path: &str) -> Result<()> {
    let is_declared = |name: &str| daemon.launcher.settings.now().config.templates.contains_key(name);
    match path.split('/').skip(1).collect::<Vec<_>>()[..] {
        ["v1", "run"] | ["v1" | "v2", "sandboxes", ..] | ["sandboxes", ..] => Ok(()),
        ["v1", "templates"] if method == Method::GET => Ok(()),
        ["v1", "templates", name] | ["templates", "aliases", name]
            if method == Method::GET
                && is_declared(&percent_encoding::percent_decode_str(name).decode_utf8_lossy()) =>
        {
            Ok(())
        }
        _ => refuse!(LocalToHost, "{method} {path} concerns one host, and this is a fleet; {ADVICE}"),
    }
}

/// What a create must pass before all else, if it is for any host.
pub fn check_create(
    daemon: &Daemon,
    caller: &Caller,
    headers: &HeaderMap,
    request: &CreateSandbox,
    key: Option<&Key>,
) -> Result<()> {
    if !is_for_any_host(headers) {
        return Ok(());
    }
    let CreateSandbox { template, volumes, private_network, ports, .. } = request;
    if !daemon.launcher.settings.now().config.templates.contains_key(template) {
        refuse!(
            LocalToHost,
            "the fleet declares no template {template:?}, and any other is local to one host; {ADVICE}"
        );
    }
    let has_own = daemon.templates.name_for(caller, template)? != *template;
    for (is_asked, what) in [
        (has_own, "the key's own template of that name"),
        (!volumes.is_empty(), "a volume"),
        (private_network.is_some(), "a private network"),
        (!ports.is_empty(), "a published port"),
    ] {
        if is_asked {
            refuse!(LocalToHost, "{what} is local to one host, and this is a fleet; {ADVICE}");
        }
    }
    let is_repeat = key.map(|key| daemon.sandboxes.find(key)).transpose()?.flatten().is_some();
    if !daemon.service.is_warm() && !is_repeat {
        refuse!(NotReady, "this host is warming up, and takes no creates from a gateway yet");
    }
    Ok(())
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
