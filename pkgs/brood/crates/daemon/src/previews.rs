//! Preview URLs: HTTP and WebSocket to a port of a sandbox, for whoever has a token.

use crate::http::{Target, guest_tls};
use axum::body::Body;
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Request, Response, StatusCode};
use brood_api::ErrorCode;
use brood_core::clock::epoch_ms;
use brood_core::host::keys::Caller;
use brood_core::host::tokens::Scope;
use brood_core::sandbox::previews::TOKEN_NAME;
use brood_core::sandbox::tunnel;
use brood_core::state::ingress::Ingress;
use brood_core::{Core, Error, Result, refuse};
use hyper_util::rt::TokioIo;
use std::sync::Arc;
use tokio_util::either::Either;

const TOKEN_HEADER: &str = "brood-preview-token";
const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";
/// How many connections one sandbox's previews may have. Visitors must leave some of its tasks to its owner's file
/// requests.
const MAX_CONNECTIONS: usize = 192;

/// Splits `NAME=VALUE` items into our tokens and the rest.
fn sift<'a>(items: impl Iterator<Item = &'a str>) -> (Vec<String>, Vec<&'a str>) {
    let mut tokens = Vec::new();
    let mut rest = Vec::new();
    for item in items {
        match item.split_once('=') {
            Some((TOKEN_NAME, token)) => tokens.push(token.into()),
            _ => rest.push(item),
        }
    }
    (tokens, rest)
}

/// Takes every token out of the request, so that the guest sees none. Those from the query come first, and are counted.
fn take_tokens<B>(request: &mut Request<B>) -> Result<(Vec<String>, usize)> {
    let (mut tokens, query) = sift(request.uri().query().into_iter().flat_map(|query| query.split('&')));
    let in_query = tokens.len();
    let path = request.uri().path();
    let uri = if query.is_empty() { path.parse() } else { format!("{path}?{}", query.join("&")).parse() };
    *request.uri_mut() = uri.map_err(Error::bad_request)?;
    let headers = request.headers_mut();
    if let Some(value) = headers.remove(TOKEN_HEADER)
        && let Ok(token) = value.to_str()
    {
        tokens.push(token.into());
    }
    let jars: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(|jar| String::from_utf8_lossy(jar.as_bytes())).collect();
    let (from_cookies, cookies) = sift(jars.iter().flat_map(|jar| jar.split(';')).map(str::trim));
    let cookies = HeaderValue::from_bytes(cookies.join("; ").as_bytes()).map_err(Error::internal)?;
    headers.remove(header::COOKIE);
    if !cookies.is_empty() {
        headers.insert(header::COOKIE, cookies);
    }
    tokens.extend(from_cookies);
    Ok((tokens, in_query))
}

/// Removes what concerns one connection only. hyper sets the framing anew.
fn next_hop(headers: &mut HeaderMap, upgrading: bool) {
    for name in ["connection", "keep-alive", "proxy-connection", "te"] {
        headers.remove(name);
    }
    if upgrading {
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    } else {
        headers.remove(header::UPGRADE);
    }
}

/// Says whether an E2B client made the sandbox, with a key that still stands.
fn is_e2b_sandbox(core: &Core, id: &str) -> bool {
    core.sandbox(id).is_ok_and(|sandbox| sandbox.profile().ingress.is_some() && sandbox.owner_key().is_some())
}

/// Gives the guest the host name that its owner chose. The one that the visitor used moves to `X-Forwarded-Host`.
fn mask_host(headers: &mut HeaderMap, ingress: &Ingress, port: u16) -> Result<()> {
    let Some(masked) = ingress.masked_host(port) else { return Ok(()) };
    if let Some(visited) = headers.insert(header::HOST, masked.parse().map_err(Error::internal)?) {
        headers.insert("x-forwarded-host", visited);
    }
    Ok(())
}

/// Takes the tokens out of a request that may pass. Returns the cookie to set, if it is to get one.
async fn authorize(core: &Core, target: &Target, request: &mut Request<Body>) -> Result<Option<String>> {
    let signer = core.signer_for(&target.id).await?;
    let (tokens, in_query) = take_tokens(request)?;
    let is_public = core.sandbox(&target.id).is_ok_and(|sandbox| sandbox.profile().is_public)
        && core.host.settings.now().config.e2b_public_traffic
        && core.owner_key(&target.id).is_some();
    let traffic = request.headers_mut().remove(TRAFFIC_HEADER);
    if is_public || traffic.is_some_and(|token| signer.accepts(Scope::Traffic, &target.id, token.as_bytes()))
    {
        return Ok(None);
    }
    // E2B's clients expect a 403. A visitor with a preview's token, or of any other sandbox, gets the 401 below.
    if tokens.is_empty() && is_e2b_sandbox(core, &target.id) {
        refuse!(
            Forbidden,
            "this port needs the sandbox's traffic access token, in the header {TRAFFIC_HEADER}"
        );
    }
    let valid = tokens
        .iter()
        .enumerate()
        .filter_map(|(at, token)| Some((at, signer.preview_expiry(&target.id, target.port, token)?)));
    let Some((at, expiry)) = valid.max_by_key(|(at, expiry)| (*expiry, std::cmp::Reverse(*at))) else {
        refuse!(
            Unauthorized,
            "this preview needs the token that came with its URL, under a key that still stands"
        );
    };
    let Some(left_ms) = expiry.checked_sub(epoch_ms()) else {
        refuse!(Unauthorized, "the preview's token has expired");
    };
    if at >= in_query {
        return Ok(None);
    }
    // The token came in the query, which the page's own requests will not carry.
    let token = &tokens[at];
    let seconds = left_ms.div_ceil(1000);
    Ok(Some(format!("{TOKEN_NAME}={token}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax")))
}

pub async fn serve(core: &Arc<Core>, target: Target, mut request: Request<Body>) -> Result<Response<Body>> {
    let cookie = authorize(core, &target, &mut request).await?;
    let is_secure = core.host.settings.now().config.preview_url.starts_with("https");
    if request.version() == hyper::Version::HTTP_2 {
        *request.version_mut() = hyper::Version::HTTP_11;
    }
    let upgrade = request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
    next_hop(request.headers_mut(), upgrade.is_some());
    let scheme = if is_secure { "https" } else { "http" };
    request.headers_mut().insert("x-forwarded-proto", HeaderValue::from_static(scheme));

    let sandbox = core.sandbox(&target.id)?;
    let ingress = sandbox.profile().ingress.clone().unwrap_or_default();
    mask_host(request.headers_mut(), &ingress, target.port)?;
    let Some(seat) = sandbox.awake().await?.take_seat(MAX_CONNECTIONS) else {
        refuse!(AtCapacity, "the sandbox's previews have their limit of {MAX_CONNECTIONS} connections");
    };
    let (stream, tunnel) = tunnel::connect(&sandbox, target.port).await?;
    let stream = if ingress.https_ports.contains(&target.port) {
        let secured = guest_tls::connect(stream).await.map_err(|error| {
            Error::new(
                ErrorCode::PortClosed,
                format!("port {} of the sandbox does not speak TLS: {error}", target.port),
            )
        });
        Either::Right(Box::new(secured?))
    } else {
        Either::Left(stream)
    };
    let not_http = |error| {
        Error::new(
            ErrorCode::PortClosed,
            format!("port {} of the sandbox gave no HTTP answer: {error}", target.port),
        )
    };
    let mut client = hyper::client::conn::http1::Builder::new();
    // E2B's proxy writes `Host` and not `host`, and programs that were written for it may compare the case.
    client.title_case_headers(sandbox.profile().ingress.is_some());
    let (mut sender, connection) = client.handshake(TokioIo::new(stream)).await.map_err(not_http)?;
    let tunnel = Arc::new((tunnel, seat));
    let held = tunnel.clone();
    tokio::spawn(async move {
        let (tunnel, _seat) = &*held;
        let _ = tunnel.carry(connection.with_upgrades()).await;
    });
    let mut response = sender.send_request(request).await.map_err(not_http)?;

    let upgrade = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    if upgrade.is_none() && response.status().is_informational() {
        refuse!(PortClosed, "port {} of the sandbox switched protocols unasked", target.port);
    }
    next_hop(response.headers_mut(), upgrade.is_some());
    if let Some(client) = upgrade {
        let server = hyper::upgrade::on(&mut response);
        let owner = core.owner_key(&target.id).map_or(Caller::Local, Caller::Key);
        tokio::spawn(async move {
            let (tunnel, _seat) = &*tunnel;
            let (client, server) = tokio::try_join!(client, server).ok()?;
            let mut client = TokioIo::new(client);
            let mut server = TokioIo::new(server);
            let copying = async move { tokio::io::copy_bidirectional(&mut client, &mut server).await };
            tokio::select! {
                copied = tunnel.carry(copying) => copied.ok(),
                () = owner.revoked() => None,
            }
        });
    }
    if let Some(cookie) = cookie {
        let secure = if is_secure { "; Secure" } else { "" };
        let cookie = (cookie + secure).parse().map_err(Error::internal)?;
        response.headers_mut().append(header::SET_COOKIE, cookie);
    }
    *response.version_mut() = hyper::Version::HTTP_11;
    Ok(response.map(Body::new))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guest_gets_all_of_a_request_but_its_tokens() {
        let request = Request::get("/a?x=1&brood_token=q&y").header("cookie", "k=v; brood_token=c; l=w");
        let mut request = request.header(TOKEN_HEADER, "h").body(()).unwrap();
        assert_eq!(take_tokens(&mut request).unwrap(), (vec!["q".into(), "h".into(), "c".into()], 1));
        assert_eq!((request.uri().to_string(), request.headers().len()), ("/a?x=1&y".into(), 1));
        assert_eq!(request.headers()["cookie"], "k=v; l=w");
    }
}
