//! A tenant reaches no private address. Each test names a mock, which must then see no connection.

use crate::host::{Host, refused};
use crate::mock::{Mock, answer, challenge, redirect};
use brood_api::ErrorCode;

const SPELLINGS_OF_LOOPBACK: [&str; 11] = [
    "registry.test",
    "localhost",
    "127.0.0.1",
    "127.0.0.1.",
    "127.1",
    "2130706433",
    "0x7f.0.0.1",
    "0177.0.0.1",
    "%31%32%37.0.0.1",
    "[::ffff:127.0.0.1]",
    "[::ffff:7f00:1]",
];

#[tokio::test]
async fn a_registry_at_a_private_address_is_refused() {
    for name in ["registry.test", "localhost", "127.1", "0x7f.0.0.1", "[::ffff:127.0.0.1]"] {
        let mock = Mock::plain().await.named(name);
        refused(Host::new().pull_as_tenant(&mock).await, ErrorCode::Forbidden, "is at a private address");
        assert_eq!(mock.connections(), 0, "{name}");
    }
}

#[tokio::test]
async fn a_redirect_or_a_token_service_at_a_private_address_is_refused() {
    for name in SPELLINGS_OF_LOOPBACK {
        let private = Mock::plain().await.named(name);
        for reply in [redirect(&format!("http://{}/", private.host)), challenge(&private.host)] {
            let registry = Mock::new(move |_, _| Some(reply.clone())).await;
            let mut host = Host::new();
            host.table(&registry).for_all_keys = true;
            refused(host.pull_as_tenant(&registry).await, ErrorCode::Forbidden, "is at a private address");
            assert_eq!(registry.count(""), 1, "{name}");
            assert_eq!(private.connections(), 0, "{name}");
        }
    }
}

#[tokio::test]
async fn a_tenant_is_refused_while_an_admin_has_a_connection_open() {
    let mock = Mock::secure(|_, _| None).await;
    let mut host = Host::new();
    host.trust(&mock);
    let _admins_pull = host.pull(&mock).await.unwrap();
    refused(host.pull_as_tenant(&mock).await, ErrorCode::Forbidden, "is at a private address");
    assert_eq!(mock.count(""), 4);
}

#[tokio::test]
async fn a_connection_to_a_mirror_does_not_serve_the_registrys_redirect_to_it() {
    let mirror = Mock::new(|_, _| Some(answer(404, "", ""))).await.named("mirror.test");
    let location = format!("http://{}/private", mirror.host);
    let registry = Mock::new(move |_, _| Some(redirect(&location))).await;
    let mut host = Host::new();
    host.table(&mirror).insecure = true;
    host.table(&registry).for_all_keys = true;
    host.table(&registry).mirrors = vec![mirror.host.clone()];
    refused(host.pull_as_tenant(&registry).await, ErrorCode::Forbidden, "is at a private address");
    assert_eq!(mirror.count(""), 1);
}

#[tokio::test]
async fn a_table_applies_however_it_spells_its_address() {
    let mock = Mock::plain().await.named("127.1");
    let mut host = Host::new();
    host.table(&mock).for_all_keys = true;
    host.pull_as_tenant(&mock).await.unwrap();
    assert_eq!(mock.count(""), 4);
}
