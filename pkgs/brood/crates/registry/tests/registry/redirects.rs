//! Which redirects are followed, and what they carry.

use crate::host::{Host, refused};
use crate::mock::{CLOSE, LAYER, Mock, challenge, digest, is_for_layer, redirect};
use brood_api::ErrorCode;

#[tokio::test]
async fn five_redirects_are_followed_and_no_more() {
    let mock = Mock::new(|_, _| Some(redirect("again"))).await;
    refused(Host::new().pull(&mock).await, ErrorCode::PullFailed, "redirects more than 5 times");
    assert_eq!(mock.count("GET /v2/a/b/manifests/again "), 5);
}

#[tokio::test]
async fn a_redirect_with_a_login_or_another_scheme_is_refused() {
    let store = Mock::plain().await;
    for start in ["http://me:secret@", "ftp://"] {
        let location = format!("{start}{}/", store.host);
        let mock = Mock::new(move |_, _| Some(redirect(&location))).await;
        refused(Host::new().pull(&mock).await, ErrorCode::PullFailed, "cannot be followed");
    }
    assert_eq!(store.connections(), 0);
}

#[tokio::test]
async fn https_leads_to_plain_http_only_where_the_operator_allows_it() {
    let store = Mock::plain().await;
    let location = format!("http://{}/{}", store.host, digest(LAYER));
    let mock = Mock::secure(move |_, request| is_for_layer(request).then(|| redirect(&location))).await;
    let mut host = Host::new();
    host.trust(&mock);
    refused(host.pull(&mock).await, ErrorCode::PullFailed, "from HTTPS to plain HTTP");
    assert_eq!(store.connections(), 0);

    host.table(&store).insecure = true;
    host.pull(&mock).await.unwrap();
    assert_eq!(store.count(""), 1);
    assert_eq!(store.count("referer"), 0);
}

#[tokio::test]
async fn a_registry_with_tls_cannot_send_credentials_to_a_token_service_without() {
    let service = Mock::plain().await;
    let reply = challenge(&service.host);
    let mock = Mock::secure(move |_, _| Some(reply.clone())).await;
    let mut host = Host::new();
    host.trust(&mock);
    refused(host.pull(&mock).await, ErrorCode::PullFailed, "must use HTTPS");
    assert_eq!(service.connections(), 0);
}

#[tokio::test]
async fn a_refresh_token_follows_no_redirect_to_another_origin() {
    let stranger = Mock::plain().await;
    let location = format!("http://{}/token", stranger.host);
    let mock = Mock::new(move |host, request| {
        Some(if request.starts_with("POST /token ") { redirect(&location) } else { challenge(host) })
    })
    .await;
    let host = Host::new();
    let mut access = host.access(&mock);
    access.credentials.get_mut(&mock.host).unwrap().identity_token = Some("lasting".into());
    refused(host.pull_with(&mock, access).await, ErrorCode::PullFailed, "cannot be followed");
    assert_eq!(mock.count("&refresh_token=lasting"), 1);
    assert_eq!(stranger.connections(), 0);
}

#[tokio::test]
async fn an_error_shows_no_signature() {
    let store = Mock::new(|_, _| Some(format!("not HTTP\r\n\r\n{CLOSE}"))).await;
    let location = format!("http://{}/blob?signature=sesame", store.host);
    let mock = Mock::new(move |_, _| Some(redirect(&location))).await;
    let message =
        refused(Host::new().pull(&mock).await, ErrorCode::PullFailed, "does not answer as a registry");
    assert!(!message.contains("sesame"), "{message}");
}

#[tokio::test]
async fn a_pull_keeps_connections_to_only_eight_origins() {
    let registry = Mock::plain().await;
    // Each of the pull's four requests passes through three origins that no other does.
    let hops = Mock::new({
        let registry = registry.host.clone();
        move |address, request| {
            let path = request.split(' ').nth(1)?;
            let name = request.lines().find_map(|line| line.strip_prefix("host: "))?;
            let port = address.rsplit(':').next()?;
            let next = match name.matches("hop.").count() {
                0 => format!("hop.n{}.test:{port}", &digest(path)[7..15]),
                1 | 2 => format!("hop.{name}"),
                _ => registry.clone(),
            };
            Some(redirect(&format!("http://{next}{path}")))
        }
    })
    .await;
    let host = Host::new();
    let _pull = host.pull(&hops).await.unwrap();
    assert_eq!(hops.count("host: hop."), 12);
    hops.wait_for_open_connections(8).await;
}
