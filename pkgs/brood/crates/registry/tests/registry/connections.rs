//! TLS, kept connections, and the limits on an answer.

use crate::host::{Host, UNKNOWN_NAME, refused};
use crate::mock::{HANG, Mock, PAUSE, answer};
use brood_api::ErrorCode;
use brood_registry::{Access, Cache};
use std::time::Duration;
use tokio::net::TcpListener;

#[tokio::test]
async fn a_pull_keeps_its_connection_and_closes_it_at_its_end() {
    let mock = Mock::secure(|_, request| {
        let has_login = request.contains("authorization: Basic");
        (!has_login).then(|| answer(401, "www-authenticate: Basic realm=\"x\"\r\n", "log in first"))
    })
    .await;
    let mut host = Host::new();
    host.trust(&mock);
    let pull = host.pull(&mock).await.unwrap();
    assert_eq!(mock.count(""), 5);
    assert_eq!(mock.connections(), 1);
    drop(pull);
    mock.wait_for_open_connections(0).await;
}

#[tokio::test]
async fn two_keys_share_no_connection() {
    let mock = Mock::secure(|_, _| None).await;
    let mut host = Host::new();
    host.trust(&mock);
    host.table(&mock).for_all_keys = true;
    let _admins_pull = host.pull(&mock).await.unwrap();
    let _tenants_pull = host.pull_as_tenant(&mock).await.unwrap();
    assert_eq!(mock.connections(), 2);
}

#[tokio::test]
async fn a_certificate_must_come_from_the_ca_file_and_name_the_host() {
    let mock = Mock::secure(|_, _| None).await;
    let mut host = Host::new();
    refused(host.pull(&mock).await, ErrorCode::PullFailed, "its certificate must name it");

    // On the loopback, a bad certificate must not lead to plain HTTP either.
    let mock = mock.named("localhost");
    host.trust(&mock);
    refused(host.pull(&mock).await, ErrorCode::PullFailed, "its certificate must name it");
    assert_eq!(mock.connections(), 2);

    std::fs::write(host.table(&mock).ca_file.as_ref().unwrap(), "").unwrap();
    refused(host.pull(&mock).await, ErrorCode::PullFailed, "it holds no certificate");
}

#[tokio::test]
async fn plain_http_needs_insecure_away_from_the_loopback() {
    let mock = Mock::plain().await.named("registry.test");
    let mut host = Host::new();
    refused(host.pull(&mock).await, ErrorCode::PullFailed, "for plain HTTP, set insecure");
    assert_eq!(mock.count(""), 0);
    host.table(&mock).insecure = true;
    host.pull(&mock).await.unwrap();
}

#[tokio::test]
async fn the_systems_resolver_finds_localhost() {
    let mock = Mock::plain().await.named("localhost");
    let mut host = Host::new();
    host.cache = Cache::new(host.folder.path().join("cache"), host.folder.path().join("scratch"));
    host.table(&mock).insecure = true;
    refused(host.pull_as_tenant(&mock).await, ErrorCode::Forbidden, "is at a private address");
    host.pull(&mock).await.unwrap();
}

#[tokio::test]
async fn an_unknown_name_is_reported() {
    let mock = Mock::plain().await.named(UNKNOWN_NAME);
    let words = format!("cannot reach {}: no such name", mock.host);
    refused(Host::new().pull(&mock).await, ErrorCode::PullFailed, &words);
}

#[tokio::test]
async fn a_handshake_that_gets_no_answer_ends_the_pull() {
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut mock = Mock::plain().await;
    mock.host = format!("registry.test:{}", silent.local_addr().unwrap().port());
    let host = Host::new();
    let access = Access { timeout: Duration::from_millis(300), ..host.access(&mock) };
    refused(host.pull_with(&mock, access).await, ErrorCode::PullFailed, "sent nothing for 300ms");
}

#[tokio::test]
async fn a_request_that_gets_no_answer_ends_the_pull() {
    let mock = Mock::new(|_, _| Some(HANG.into())).await;
    let host = Host::new();
    let access = Access { timeout: Duration::from_millis(300), ..host.access(&mock) };
    refused(host.pull_with(&mock, access).await, ErrorCode::PullFailed, "sent nothing for 300ms; try again");
}

#[tokio::test]
async fn a_trickle_ends_the_pull() {
    let trickle = answer(200, "", &"~".repeat(100)).replace('~', &format!("~{PAUSE}"));
    let mock = Mock::new(move |_, _| Some(trickle.clone())).await;
    let host = Host::new();
    let access = Access { timeout: Duration::from_secs(1), ..host.access(&mock) };
    refused(host.pull_with(&mock, access).await, ErrorCode::PullFailed, "it sent under 16 KiB in 1s");
}

#[tokio::test]
async fn an_overlong_head_ends_the_pull() {
    for kib in [129, 1024] {
        let header = format!("padding: {}\r\n", "x".repeat(kib << 10));
        let mock = Mock::new(move |_, _| Some(answer(200, &header, ""))).await;
        refused(Host::new().pull(&mock).await, ErrorCode::PullFailed, "does not answer as a registry");
    }
}
