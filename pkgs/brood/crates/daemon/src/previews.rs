//! Preview URLs: HTTP and WebSocket to a port of a sandbox, for whoever has a token.
//!
//! Each port of each sandbox has a host name of its own, `PORT-ID.` before that of `preview_url`, so that a browser keeps
//! their pages apart. A token is its expiry and an HMAC of that with the sandbox and the port, so none is stored.
//! The tokens of the E2B protocol are made in the same way, and last as long as their sandbox.

use crate::daemon::Daemon;
use crate::error::{coded, refuse};
use crate::keys::{Caller, Key};
use crate::tasks;
use anyhow::Result;
use axum::body::Body;
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Request, Response, StatusCode};
use brood_api::{CreatePreview, ErrorCode, Preview};
use hmac::{Hmac, Mac};
use hyper_util::rt::TokioIo;
use sha2::{Digest, Sha256};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// The name of the query parameter and of the cookie.
const TOKEN: &str = "brood_token";
const TOKEN_HEADER: &str = "brood-preview-token";
const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";
/// Of one sandbox. Visitors must leave some of its tasks to its owner's file requests.
const MAX_CONNECTIONS: usize = 192;
const DEFAULT_TTL_MS: u64 = 60 * 60 * 1000;
const MAX_TTL_MS: u64 = 30 * 24 * DEFAULT_TTL_MS;

pub struct Target {
    pub id: String,
    pub port: u16,
}

fn now_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().try_into().unwrap_or(u64::MAX)
}

impl Target {
    /// `None` unless the request is for a preview's host name.
    pub fn of(headers: &HeaderMap, preview_url: &str) -> Option<Self> {
        let host = headers.get(header::HOST)?.to_str().ok()?.split(':').next()?.to_ascii_lowercase();
        let ((label, domain), ours) =
            (host.split_once('.')?, preview_url.split_once("://")?.1.split(':').next()?);
        let (port, id) = label.split_once('-').filter(|_| domain.trim_end_matches('.') == ours)?;
        Some(Self { id: id.into(), port: port.parse().ok()? })
    }

    /// Errors quote the id, and anybody can send one.
    pub fn clipped(mut self) -> Self {
        self.id.truncate(self.id.floor_char_boundary(64));
        self
    }

    fn signer(&self, secret: &str, expiry_ms: u64) -> Hmac<Sha256> {
        signer(secret).chain_update(format!("preview {} {} {expiry_ms}", self.id, self.port))
    }

    fn sign(&self, secret: &str, expiry_ms: u64) -> String {
        format!("{expiry_ms}.{}", hex::encode(self.signer(secret, expiry_ms).finalize().into_bytes()))
    }

    /// When the token expires, if it is one of ours for this port.
    fn verify(&self, secret: &str, token: &str) -> Option<u64> {
        let (expiry, signature) = token.split_once('.')?;
        let expiry = expiry.parse().ok()?;
        self.signer(secret, expiry).verify_slice(&hex::decode(signature).ok()?).ok().map(|()| expiry)
    }
}

/// What signs a sandbox's tokens. It depends on the key that owns the sandbox, so that they end with that key, even if a
/// later one takes its name.
#[derive(Clone)]
pub struct Secret(String);

/// What a token of the E2B protocol opens.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// Commands and files.
    Envd,
    /// The previews of all ports.
    Traffic,
}

impl Secret {
    pub async fn of_key(daemon: &Daemon, key: Option<&Key>) -> Result<Self> {
        let secret = daemon.preview_secret.get_or_try_init(|| daemon.db.preview_secret()).await?;
        Ok(Self(format!("{secret}{}", key.map_or("", |key| &key.salt))))
    }

    pub async fn of(daemon: &Daemon, id: &str) -> Result<Self> {
        Self::of_key(daemon, key_of(daemon, id).as_deref()).await
    }

    pub fn token(&self, scope: Scope, id: &str) -> String {
        hex::encode(signer(&self.0).chain_update(format!("{scope:?} {id}")).finalize().into_bytes())
    }

    pub fn accepts(&self, scope: Scope, id: &str, token: &HeaderValue) -> bool {
        is_same(token.as_bytes(), self.token(scope, id).as_bytes())
    }
}

/// In a time that tells nothing of either.
pub fn is_same(a: &[u8], b: &[u8]) -> bool {
    Sha256::digest(a) == Sha256::digest(b)
}

fn signer(secret: &str) -> Hmac<Sha256> {
    Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length")
}

pub fn key_of(daemon: &Daemon, id: &str) -> Option<Arc<Key>> {
    daemon.keys.named(&daemon.sandboxes.look(id, |it| it.owner.clone()).ok()??)
}

pub async fn create(
    daemon: &Daemon,
    id: &str,
    CreatePreview { port, ttl_ms }: CreatePreview,
) -> Result<Preview> {
    let ttl = ttl_ms.unwrap_or(DEFAULT_TTL_MS);
    if port == 0 || !(1..=MAX_TTL_MS).contains(&ttl) {
        refuse!(BadRequest, "a preview is for a port from 1 to 65535, and lasts 1 ms to 30 days");
    }
    if !daemon.sandboxes.look(id, |it| it.state.is_alive())? {
        daemon.sandboxes.line(id)?;
    }
    let token = Target { id: id.into(), port }.sign(&Secret::of(daemon, id).await?.0, now_ms() + ttl);
    let origin =
        daemon.launcher.settings.now().config.preview_url.replacen("://", &format!("://{port}-{id}."), 1);
    Ok(Preview {
        url: format!("{origin}/?{TOKEN}={token}"),
        token,
        expires_at: crate::timestamp(Duration::from_millis(ttl)),
    })
}

/// Splits `NAME=VALUE` items into our tokens and the rest.
fn sift<'a>(items: impl Iterator<Item = &'a str>) -> (Vec<String>, Vec<&'a str>) {
    let (mut tokens, mut rest) = (Vec::new(), Vec::new());
    for item in items {
        match item.split_once('=') {
            Some((TOKEN, token)) => tokens.push(token.into()),
            _ => rest.push(item),
        }
    }
    (tokens, rest)
}

/// Takes every token out of the request, so that the guest sees none. Those from the query come first, and are counted.
fn take_tokens<B>(request: &mut Request<B>) -> Result<(Vec<String>, usize)> {
    let (mut tokens, query) = sift(request.uri().query().into_iter().flat_map(|query| query.split('&')));
    let (in_query, path) = (tokens.len(), request.uri().path());
    *request.uri_mut() =
        if query.is_empty() { path.parse() } else { format!("{path}?{}", query.join("&")).parse() }
            .map_err(|error| coded(ErrorCode::BadRequest, error))?;
    let headers = request.headers_mut();
    tokens.extend(headers.remove(TOKEN_HEADER).and_then(|token| Some(token.to_str().ok()?.into())));
    let jars: Vec<_> =
        headers.get_all(header::COOKIE).iter().map(|it| String::from_utf8_lossy(it.as_bytes())).collect();
    let (from_cookies, cookies) = sift(jars.iter().flat_map(|jar| jar.split(';')).map(str::trim));
    let cookies = HeaderValue::from_bytes(cookies.join("; ").as_bytes())?;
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

/// Takes the tokens out of a request that may pass. Returns the cookie to set, if it is to get one.
async fn authorize(daemon: &Daemon, target: &Target, request: &mut Request<Body>) -> Result<Option<String>> {
    let (secret, (tokens, in_query)) = (Secret::of(daemon, &target.id).await?, take_tokens(request)?);
    let is_public = daemon.sandboxes.is_public(&target.id)
        && daemon.launcher.settings.now().config.e2b_public_traffic
        && key_of(daemon, &target.id).is_some();
    let traffic = request.headers_mut().remove(TRAFFIC_HEADER);
    if is_public || traffic.is_some_and(|token| secret.accepts(Scope::Traffic, &target.id, &token)) {
        return Ok(None);
    }
    let valid =
        tokens.iter().enumerate().filter_map(|(at, token)| Some((at, target.verify(&secret.0, token)?)));
    let Some((at, expiry)) = valid.max_by_key(|(at, expiry)| (*expiry, std::cmp::Reverse(*at))) else {
        refuse!(
            Unauthorized,
            "this preview needs the token that came with its URL, under a key that still stands"
        );
    };
    let Some(left_ms) = expiry.checked_sub(now_ms()) else {
        refuse!(Unauthorized, "the preview's token has expired");
    };
    // The page's own requests carry no query of ours.
    let (token, seconds) = (&tokens[at], left_ms.div_ceil(1000));
    Ok((at < in_query).then(|| format!("{TOKEN}={token}; Max-Age={seconds}; Path=/; HttpOnly; SameSite=Lax")))
}

pub async fn serve(
    daemon: &Arc<Daemon>,
    target: Target,
    mut request: Request<Body>,
) -> Result<Response<Body>> {
    let cookie = authorize(daemon, &target, &mut request).await?;
    let is_secure = daemon.launcher.settings.now().config.preview_url.starts_with("https");
    if request.version() == hyper::Version::HTTP_2 {
        *request.version_mut() = hyper::Version::HTTP_11;
    }
    let upgrade = request.headers().contains_key(header::UPGRADE).then(|| hyper::upgrade::on(&mut request));
    next_hop(request.headers_mut(), upgrade.is_some());
    request
        .headers_mut()
        .insert("x-forwarded-proto", HeaderValue::from_static(if is_secure { "https" } else { "http" }));

    let Some(seat) = daemon.awake(&target.id).await?.take_seat(MAX_CONNECTIONS) else {
        refuse!(AtCapacity, "the sandbox's previews have their limit of {MAX_CONNECTIONS} connections");
    };
    let (stream, tunnel) = tasks::connect(daemon, &target.id, target.port).await?;
    let not_http = |error| {
        coded(
            ErrorCode::PortClosed,
            format!("port {} of the sandbox gave no HTTP answer: {error}", target.port),
        )
    };
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(not_http)?;
    let tunnel = Arc::new((tunnel, seat));
    let held = tunnel.clone();
    tokio::spawn(async move {
        let _ = connection.with_upgrades().await;
        drop(held);
    });
    let mut response = sender.send_request(request).await.map_err(not_http)?;

    let upgrade = upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS);
    if upgrade.is_none() && response.status().is_informational() {
        refuse!(PortClosed, "port {} of the sandbox switched protocols unasked", target.port);
    }
    next_hop(response.headers_mut(), upgrade.is_some());
    if let Some(client) = upgrade {
        let (server, owner) = (
            hyper::upgrade::on(&mut response),
            key_of(daemon, &target.id).map_or(Caller::Local, Caller::Key),
        );
        tokio::spawn(async move {
            let (_tunnel, (client, server)) = (tunnel, tokio::try_join!(client, server).ok()?);
            let (mut client, mut server) = (TokioIo::new(client), TokioIo::new(server));
            tokio::select! {
                copied = tokio::io::copy_bidirectional(&mut client, &mut server) => copied.ok(),
                () = owner.revoked() => None,
            }
        });
    }
    if let Some(cookie) = cookie {
        let secure = if is_secure { "; Secure" } else { "" };
        response.headers_mut().append(header::SET_COOKIE, (cookie + secure).parse()?);
    }
    *response.version_mut() = hyper::Version::HTTP_11;
    Ok(response.map(Body::new))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_good_for_one_port_of_one_sandbox_and_one_expiry() {
        let target = |id: &str, port| Target { id: id.into(), port };
        let token = target("a", 80).sign("secret", 7);
        assert_eq!(target("a", 80).verify("secret", &token), Some(7));
        assert_eq!(
            target("a", 81).verify("secret", &token).or(target("b", 80).verify("secret", &token)),
            None
        );
        for forged in [&token.replacen('7', "8", 1), &token[..token.len() - 2], "7.", ""] {
            assert_eq!(target("a", 80).verify("secret", forged), None, "{forged}");
        }
        assert_eq!(target("a", 80).verify("another", &token), None);
    }

    #[test]
    fn the_guest_gets_all_of_a_request_but_its_tokens() {
        let request = Request::get("/a?x=1&brood_token=q&y").header("cookie", "k=v; brood_token=c; l=w");
        let mut request = request.header(TOKEN_HEADER, "h").body(()).unwrap();
        assert_eq!(take_tokens(&mut request).unwrap(), (vec!["q".into(), "h".into(), "c".into()], 1));
        assert_eq!((request.uri().to_string(), request.headers().len()), ("/a?x=1&y".into(), 1));
        assert_eq!(request.headers()["cookie"], "k=v; l=w");
    }
}
