//! Pulls from a mock registry on loopback.

use brood_api::{BuildEvent, Credential, Error, ErrorCode, Pull};
use brood_config::Registry;
use brood_registry::{Access, Cache, Resolved};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

const LAYER: &str = "the bytes of a layer";
const CONFIG: &str = r#"{"os":"linux","architecture":"amd64"}"#;
/// An answer that ends in this leaves the connection open.
const HANG: &str = "<hang>";

fn digest(text: &str) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(text)))
}

fn descriptor(text: &str, architecture: &str) -> Value {
    let platform = json!({"os": "linux", "architecture": architecture});
    json!({"digest": digest(text), "size": text.len(), "platform": platform})
}

fn manifest() -> String {
    json!({"config": descriptor(CONFIG, ""), "layers": [descriptor(LAYER, "")]}).to_string()
}

fn answer(status: u16, headers: &str, body: &str) -> String {
    format!("HTTP/1.1 {status} X\r\n{headers}content-length: {}\r\n\r\n{body}", body.len())
}

fn usual(request: &str) -> String {
    if request.contains("/manifests/latest") {
        let index = json!({"manifests": [descriptor("other", "arm64"), descriptor(&manifest(), "amd64")]});
        return answer(200, "", &index.to_string());
    }
    let found =
        [manifest(), CONFIG.into(), LAYER.into()].into_iter().find(|it| request.contains(&digest(it)));
    found.map_or_else(|| answer(404, "", ""), |body| answer(200, "", &body))
}

fn is_for_layer(request: &str) -> bool {
    request.contains(&digest(LAYER))
}

struct Mock {
    host: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Mock {
    /// `special` is given the mock's host and the request, and may answer in place of a plain registry.
    async fn new(special: impl Fn(&str, &str) -> Option<String> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mock = Self { host: listener.local_addr().unwrap().to_string(), requests: Arc::default() };
        let (host, requests) = (mock.host.clone(), mock.requests.clone());
        tokio::spawn(async move {
            let mut hanging = Vec::new();
            loop {
                let (mut stream, _) = listener.accept().await.unwrap();
                let mut buffer = vec![0; 8192];
                let len = stream.read(&mut buffer).await.unwrap_or(0);
                // A TLS handshake is hung up on.
                if !buffer[0].is_ascii_uppercase() {
                    continue;
                }
                let request = String::from_utf8_lossy(&buffer[..len]).into_owned();
                let reply = special(&host, &request).unwrap_or_else(|| usual(&request));
                requests.lock().unwrap().push(request);
                let _ = stream.write_all(reply.trim_end_matches(HANG).as_bytes()).await;
                hanging.extend(reply.ends_with(HANG).then_some(stream));
            }
        });
        mock
    }

    async fn plain() -> Self {
        Self::new(|_, _| None).await
    }

    fn count(&self, text: &str) -> usize {
        self.requests.lock().unwrap().iter().filter(|request| request.contains(text)).count()
    }
}

struct Host {
    folder: tempfile::TempDir,
    cache: Cache,
    registries: BTreeMap<String, Registry>,
}

impl Host {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::new(folder.path().join("cache"), folder.path().join("scratch"));
        Self { folder, cache, registries: BTreeMap::new() }
    }

    fn access(&self, mock: &Mock) -> Access<'_> {
        let credential =
            Credential { username: "me".into(), password: "secret".into(), identity_token: None };
        Access {
            registries: &self.registries,
            timeout: Duration::from_secs(30),
            tenant: None,
            pull: Pull::Missing,
            credentials: [(mock.host.clone(), credential)].into(),
            report: &|_| (),
            make_room: &|_| Ok(()),
        }
    }

    async fn resolve<'a>(&'a self, mock: &Mock, access: Access<'a>) -> anyhow::Result<Resolved<'a>> {
        sendable(self.cache.resolve(&format!("{}/a/b", mock.host).parse().unwrap(), access)).await
    }

    async fn pull_with<'a>(&'a self, mock: &Mock, access: Access<'a>) -> anyhow::Result<Resolved<'a>> {
        let resolved = self.resolve(mock, access).await?;
        sendable(resolved.fetch()).await?;
        Ok(resolved)
    }

    async fn pull(&self, mock: &Mock) -> anyhow::Result<Resolved<'_>> {
        self.pull_with(mock, self.access(mock)).await
    }
}

fn sendable<T: Send>(future: T) -> T {
    future
}

#[track_caller]
fn refused<T>(outcome: anyhow::Result<T>, code: ErrorCode, words: &str) -> String {
    let error: Error = outcome.err().unwrap().downcast().unwrap();
    assert!(error.code == code && error.message.contains(words), "{error:?}");
    error.message
}

fn challenge(host: &str) -> String {
    answer(401, &format!("www-authenticate: Bearer realm=\"http://{host}/token\",service=\"a,b\"\r\n"), "")
}

#[tokio::test]
async fn a_token_is_fetched_and_renewed_and_the_index_gives_our_platform() {
    let renewed = AtomicBool::new(false);
    let mock = Mock::new(move |host, request| {
        if request.starts_with("GET /token?service=a%2Cb&scope=repository%3Aa%2Fb%3Apull ") {
            let token = if renewed.swap(true, Relaxed) { "second" } else { "first" };
            return Some(answer(200, "", &json!({"token": token}).to_string()));
        }
        let needed = if is_for_layer(request) { "Bearer second" } else { "Bearer first" };
        (!request.contains(needed)).then(|| challenge(host))
    })
    .await;
    let (host, progress) = (Host::new(), Mutex::new(Vec::new()));
    let report = |event| {
        if let BuildEvent::Layer { bytes, .. } = event {
            progress.lock().unwrap().push(bytes);
        }
    };
    let resolved = host.pull_with(&mock, Access { report: &report, ..host.access(&mock) }).await.unwrap();
    assert_eq!(resolved.manifest(), digest(&manifest()));
    let layer = resolved.folder().join("blobs").join(digest(LAYER).replace(':', "/"));
    assert_eq!(std::fs::read_to_string(layer).unwrap(), LAYER);
    assert_eq!(mock.count("Basic bWU6c2VjcmV0"), 2);
    assert_eq!(*progress.lock().unwrap(), [0, LAYER.len() as u64]);
}

#[tokio::test]
async fn authorization_does_not_follow_a_redirect_to_another_origin() {
    let store = Mock::plain().await;
    let location = format!("location: http://{}/{}?signature=1\r\n", store.host, digest(LAYER));
    let mock = Mock::new(move |_, request| match request.contains("Basic bWU6c2VjcmV0") {
        true => is_for_layer(request).then(|| answer(307, &location, "")),
        false => Some(answer(401, "www-authenticate: Basic realm=\"x\"\r\n", "")),
    })
    .await;
    Host::new().pull(&mock).await.unwrap();
    assert_eq!((store.count("signature"), store.count("authorization")), (1, 0));
}

#[tokio::test]
async fn a_refusal_is_quoted_without_secrets() {
    let mock = Mock::new(|_, _| Some(answer(403, "", r#"{"errors":[{"message":"no to secret"}]}"#))).await;
    let message = refused(Host::new().pull(&mock).await, ErrorCode::PullFailed, "docker login");
    assert!(message.contains("(no to *)"), "{message}");
    assert_eq!(mock.count(""), 1);
}

#[tokio::test]
async fn a_short_retry_after_is_honoured_and_a_long_one_is_reported() {
    let asked = AtomicBool::new(false);
    let mock =
        Mock::new(move |_, _| (!asked.swap(true, Relaxed)).then(|| answer(429, "retry-after: 0\r\n", "")))
            .await;
    Host::new().pull(&mock).await.unwrap();
    assert_eq!(mock.count("latest"), 2);

    let mock = Mock::new(|_, _| Some(answer(429, "retry-after: 3600\r\n", ""))).await;
    refused(Host::new().pull(&mock).await, ErrorCode::PullFailed, "wait 3600s");
    assert_eq!(mock.count(""), 1);
}

#[tokio::test]
async fn a_broken_download_resumes() {
    let mock = Mock::new(|_, request| {
        is_for_layer(request).then(|| match request.contains("range: bytes=15-") {
            true => answer(206, "content-range: bytes 15-19/20\r\n", "layer"),
            false => answer(200, "", LAYER).replace("layer", ""),
        })
    })
    .await;
    Host::new().pull(&mock).await.unwrap();
}

#[tokio::test]
async fn a_wrong_digest_leaves_nothing() {
    for body in [LAYER.to_uppercase(), LAYER.repeat(2)] {
        let mock = Mock::new(move |_, request| is_for_layer(request).then(|| answer(200, "", &body))).await;
        let host = Host::new();
        refused(host.pull(&mock).await, ErrorCode::PullFailed, "does not match its digest");
        assert_eq!(mock.count(&digest(LAYER)), 1);
        assert!(host.cache.list().unwrap().iter().all(|blob| blob.name != digest(LAYER)));
        assert_eq!(host.folder.path().join("scratch").read_dir().unwrap().count(), 0);
    }
}

#[tokio::test]
async fn a_stall_ends_the_pull() {
    let mock = Mock::new(|_, _| Some(answer(200, "", LAYER).replace("layer", HANG))).await;
    let host = Host::new();
    let access = Access { timeout: Duration::from_millis(300), ..host.access(&mock) };
    refused(host.pull_with(&mock, access).await, ErrorCode::PullFailed, "sent nothing for 300ms");
}

#[tokio::test]
async fn the_bytes_before_a_stall_are_reported() {
    let mock =
        Mock::new(|_, request| is_for_layer(request).then(|| answer(200, "", LAYER).replace("layer", HANG)))
            .await;
    let (host, reported) = (Host::new(), tokio::sync::Notify::new());
    let report = |event| {
        if matches!(event, BuildEvent::Layer { bytes: 15, size: 20, .. }) {
            reported.notify_one();
        }
    };
    tokio::select! {
        () = reported.notified() => {}
        _ = host.pull_with(&mock, Access { report: &report, ..host.access(&mock) }) => panic!("the pull ended"),
    }
}

#[tokio::test]
async fn concurrent_pulls_download_once_and_later_ones_need_no_network() {
    let (mock, host) = (Mock::plain().await, Host::new());
    let never = || Access { pull: Pull::Never, ..host.access(&mock) };
    refused(host.pull_with(&mock, never()).await, ErrorCode::PullFailed, "never");
    tokio::try_join!(host.pull(&mock), host.pull(&mock)).unwrap();
    host.pull(&mock).await.unwrap();
    host.pull_with(&mock, never()).await.unwrap();
    assert_eq!((mock.count(""), mock.count(&digest(LAYER))), (4, 1));
    host.pull_with(&mock, Access { pull: Pull::Always, ..host.access(&mock) }).await.unwrap();
    assert_eq!(mock.count(""), 5);
}

#[tokio::test]
async fn a_tenant_reaches_loopback_only_where_allowed_and_has_its_own_cache() {
    let (mock, mut host) = (Mock::plain().await, Host::new());
    host.pull(&mock).await.unwrap();
    let access = Access { tenant: Some("ci-1"), ..host.access(&mock) };
    refused(host.pull_with(&mock, access).await, ErrorCode::Forbidden, "for_all_keys");
    assert_eq!(mock.count(""), 4);

    host.registries.insert(mock.host.clone(), Registry { for_all_keys: true, ..Registry::default() });
    host.pull_with(&mock, Access { tenant: Some("ci-1"), ..host.access(&mock) }).await.unwrap();
    assert_eq!(host.cache.list().unwrap().iter().filter(|blob| blob.name.ends_with("@ci-1")).count(), 3);
}

#[tokio::test]
async fn mirrors_are_tried_in_order_even_for_a_tenant() {
    let empty = Mock::new(|_, _| Some(answer(404, "", ""))).await;
    let (mirror, origin, mut host) = (Mock::plain().await, Mock::plain().await, Host::new());
    let mirrors = vec![empty.host.clone(), format!("{}/hub", mirror.host)];
    host.registries.insert(origin.host.clone(), Registry { mirrors, ..Registry::default() });
    host.pull_with(&origin, Access { tenant: Some("ci"), ..host.access(&origin) }).await.unwrap();
    assert_eq!((empty.count(""), mirror.count("/v2/hub/a/b/"), origin.count("")), (1, 4, 0));
}

#[tokio::test]
async fn a_blob_in_use_is_not_removed() {
    let (mock, host) = (Mock::plain().await, Host::new());
    let resolved = host.pull(&mock).await.unwrap();
    let blobs = host.cache.list().unwrap();
    assert_eq!(blobs.iter().filter(|blob| blob.image_ids == [&digest(CONFIG)[7..]]).count(), 2);
    assert!(blobs.iter().all(|blob| blob.in_use && !host.cache.remove(blob).unwrap()));
    resolved.forget_layers();
    assert_eq!(host.cache.list().unwrap().len(), 2);
    drop(resolved);
    assert!(blobs.iter().all(|blob| host.cache.remove(blob).unwrap()));
    assert!(host.cache.list().unwrap().is_empty());
}
