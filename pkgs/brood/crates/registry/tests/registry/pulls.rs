//! Logins, retries, mirrors and the cache.

use crate::host::{Host, refused};
use crate::mock::{
    CLOSE, CONFIG, HANG, LAYER, Mock, answer, challenge, descriptor, digest, is_for_layer, manifest,
};
use brood_api::{BuildEvent, ErrorCode, Pull};
use brood_config::Registry;
use brood_registry::Access;
use serde_json::json;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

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
    let host = Host::new();
    let progress = Mutex::new(Vec::new());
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

/// Makes a registry whose tag leads to the image through so many indexes.
async fn with_nested_indexes(depth: usize) -> Mock {
    let mut nodes = vec![manifest()];
    for level in 0..depth {
        nodes.push(json!({"manifests": [descriptor(&nodes[level], "amd64")]}).to_string());
    }
    Mock::new(move |_, request| {
        if request.contains("/manifests/latest") {
            return Some(answer(200, "", &nodes[depth]));
        }
        let node = nodes.iter().find(|node| request.contains(&digest(node)))?;
        Some(answer(200, "", node))
    })
    .await
}

#[tokio::test]
async fn indexes_may_nest_four_deep() {
    let host = Host::new();
    let resolved = host.pull(&with_nested_indexes(4).await).await.unwrap();
    assert_eq!(resolved.manifest(), digest(&manifest()));
    let too_deep = host.pull(&with_nested_indexes(5).await).await;
    refused(too_deep, ErrorCode::PullFailed, "nest more than 4 deep");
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
            false => answer(200, "", LAYER).replace("layer", CLOSE),
        })
    })
    .await;
    Host::new().pull(&mock).await.unwrap();
    assert_eq!(mock.count("range: bytes=15-"), 1);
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
    let host = Host::new();
    let reported = tokio::sync::Notify::new();
    let report = |event| {
        if matches!(event, BuildEvent::Layer { bytes: 15, size: 20, .. }) {
            reported.notify_one();
        }
    };
    tokio::select! {
        () = reported.notified() => {}
        _ = host.pull_with(&mock, Access { report: &report, ..host.access(&mock) }) => panic!("the pull ended"),
    }
    // The pull has been dropped, as when its client leaves.
    mock.wait_for_open_connections(0).await;
}

#[tokio::test]
async fn concurrent_pulls_download_once_and_later_ones_need_no_network() {
    let mock = Mock::plain().await;
    let host = Host::new();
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
    let mock = Mock::plain().await;
    let mut host = Host::new();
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
    let mirror = Mock::plain().await;
    let origin = Mock::plain().await;
    let mut host = Host::new();
    let mirrors = vec![empty.host.clone(), format!("{}/hub", mirror.host)];
    host.registries.insert(origin.host.clone(), Registry { mirrors, ..Registry::default() });
    host.pull_with(&origin, Access { tenant: Some("ci"), ..host.access(&origin) }).await.unwrap();
    assert_eq!((empty.count(""), mirror.count("/v2/hub/a/b/"), origin.count("")), (1, 4, 0));
}

#[tokio::test]
async fn a_blob_in_use_is_not_removed() {
    let mock = Mock::plain().await;
    let host = Host::new();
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
