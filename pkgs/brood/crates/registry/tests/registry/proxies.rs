//! Pulls through a mock proxy.

use crate::host::{Host, UNKNOWN_NAME, refused};
use crate::mock::{Mock, answer, challenge, read_request, redirect};
use brood_api::ErrorCode;
use brood_registry::Proxies;
use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use tokio::io::{AsyncWriteExt, BufReader, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

const LOGIN: &str = "ann:sesame";
const ENCODED_LOGIN: &str = "Basic YW5uOnNlc2FtZQ==";

/// Wants a login, and then leads every connection to one mock.
struct Proxy {
    port: u16,
    /// The first line that came on each connection.
    first_lines: Arc<Mutex<Vec<String>>>,
}

impl Proxy {
    async fn to(mock: &Mock) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), first_lines: Arc::default() };
        let first_lines = proxy.first_lines.clone();
        let port = mock.port;
        tokio::spawn(async move {
            loop {
                let (client, _) = listener.accept().await.unwrap();
                tokio::spawn(relay(client, port, first_lines.clone()));
            }
        });
        proxy
    }

    /// The proxy's name is at a private address, as an operator's usually is.
    fn url(&self, login: &str) -> String {
        format!("http://{login}@proxy.test:{}", self.port)
    }

    fn for_everything(&self) -> Proxies {
        Proxies { http: self.url(LOGIN), https: self.url(LOGIN), ..Proxies::default() }
    }

    fn first_lines(&self) -> Vec<String> {
        self.first_lines.lock().unwrap().clone()
    }
}

async fn relay(client: TcpStream, port: u16, first_lines: Arc<Mutex<Vec<String>>>) -> io::Result<()> {
    let mut client = BufReader::new(client);
    let request = read_request(&mut client).await?;
    first_lines.lock().unwrap().extend(request.lines().next().map(String::from));
    if !request.contains(ENCODED_LOGIN) {
        return client.write_all(answer(407, "", "").as_bytes()).await;
    }
    let mut server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    if request.starts_with("CONNECT ") {
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await?;
    } else {
        server.write_all(request.as_bytes()).await?;
    }
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}

#[tokio::test]
async fn https_goes_through_one_tunnel_and_the_registry_never_sees_the_proxys_login() {
    let mock = Mock::secure(|_, _| None).await;
    let proxy = Proxy::to(&mock).await;
    let mut host = Host::behind(Proxies { https: proxy.url(LOGIN), ..Proxies::default() });
    host.trust(&mock);
    host.pull(&mock).await.unwrap();
    assert_eq!(proxy.first_lines(), [format!("CONNECT {} HTTP/1.1", mock.host)]);
    assert_eq!(mock.connections(), 1);
    assert_eq!(mock.count(""), 4);
    assert_eq!(mock.count(ENCODED_LOGIN), 0);
}

#[tokio::test]
async fn an_admin_pulls_from_a_name_that_only_the_proxy_knows() {
    let mock = Mock::plain().await.named(UNKNOWN_NAME);
    let proxy = Proxy::to(&mock).await;
    let mut host = Host::behind(Proxies { http: proxy.url(LOGIN), ..Proxies::default() });
    host.table(&mock).insecure = true;
    host.pull(&mock).await.unwrap();
    assert_eq!(proxy.first_lines(), [format!("GET http://{}/v2/a/b/manifests/latest HTTP/1.1", mock.host)]);
}

#[tokio::test]
async fn a_certificate_is_verified_through_the_proxy() {
    let mock = Mock::secure(|_, _| None).await;
    let proxy = Proxy::to(&mock).await;
    let host = Host::behind(proxy.for_everything());
    refused(host.pull(&mock).await, ErrorCode::PullFailed, "its certificate must name it");
    assert_eq!(proxy.first_lines().len(), 1);
    assert_eq!(mock.count(""), 0);
}

#[tokio::test]
async fn the_loopback_and_the_exceptions_are_reached_directly_and_still_checked() {
    for name in ["127.0.0.1", "localhost", "registry.near.test"] {
        let mock = Mock::plain().await.named(name);
        let proxy = Proxy::to(&mock).await;
        let mut host =
            Host::behind(Proxies { exceptions: "a.test, near.test".into(), ..proxy.for_everything() });
        host.table(&mock).insecure = true;
        refused(host.pull_as_tenant(&mock).await, ErrorCode::Forbidden, "is at a private address");
        host.pull(&mock).await.unwrap();
        assert!(proxy.first_lines().is_empty(), "{name}");
    }
}

#[tokio::test]
async fn a_tenant_reaches_a_private_registry_through_the_proxy_only_where_allowed() {
    let mock = Mock::secure(|_, _| None).await;
    let proxy = Proxy::to(&mock).await;
    let mut host = Host::behind(proxy.for_everything());
    host.trust(&mock);
    refused(host.pull_as_tenant(&mock).await, ErrorCode::Forbidden, "is at a private address");
    assert!(proxy.first_lines().is_empty());

    host.table(&mock).for_all_keys = true;
    host.pull_as_tenant(&mock).await.unwrap();
    assert_eq!(proxy.first_lines().len(), 1);
}

#[tokio::test]
async fn a_tenant_is_not_led_through_the_proxy_to_what_cannot_be_checked() {
    let private = Mock::plain().await;
    let proxy = Proxy::to(&private).await;
    let port = private.port;
    for (reply, words) in [
        (redirect(&format!("https://store.test:{port}/")), "is at a private address"),
        (redirect(&format!("https://{UNKNOWN_NAME}:{port}/")), "the host cannot look up"),
        (redirect(&format!("http://store.test:{port}/")), "plain HTTP through a proxy"),
        (challenge(&format!("tokens.test:{port}")), "plain HTTP through a proxy"),
    ] {
        let registry = Mock::new(move |_, _| Some(reply.clone())).await;
        let mut host = Host::behind(proxy.for_everything());
        host.table(&registry).for_all_keys = true;
        refused(host.pull_as_tenant(&registry).await, ErrorCode::Forbidden, words);
    }
    assert!(proxy.first_lines().is_empty());
    assert_eq!(private.connections(), 0);
}

#[tokio::test]
async fn a_proxy_that_fails_is_not_bypassed_and_its_password_is_not_shown() {
    let mock = Mock::secure(|_, _| None).await;
    let proxy = Proxy::to(&mock).await;
    for (https, words) in [
        (proxy.url("bob:sesame"), "proxy authorization required"),
        (proxy.url(LOGIN).replace("proxy.test", UNKNOWN_NAME), "cannot reach the proxy"),
        (proxy.url(LOGIN).replace("http:", "socks5:"), "HTTPS_PROXY is not an http"),
        (proxy.url("ann sesame"), "HTTPS_PROXY is not an http"),
    ] {
        let mut host = Host::behind(Proxies { https, ..Proxies::default() });
        host.trust(&mock);
        let message = refused(host.pull(&mock).await, ErrorCode::PullFailed, words);
        assert!(!message.contains("sesame"), "{message}");
    }
    assert_eq!(mock.connections(), 0);
}
