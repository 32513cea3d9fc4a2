//! A daemon on TCP: its address, our key, and whom we trust to vouch for it.

use super::duplex::Duplex;
use crate::arguments::ConnectionOptions;
use crate::show;
use anyhow::{Context, Result, anyhow, bail, ensure};
use brood_api::HOST_HEADER;
use hyper::header::{AUTHORIZATION, HOST, HeaderValue};
use hyper::{Request, Uri, http::request};
use rustix::net::sockopt;
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};
use std::fs::File;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::{Arc, Once};
use std::time::Duration;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The socket queues a handshake while the daemon restarts, which can take over a minute.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(90);
const KEEPALIVE: Duration = Duration::from_secs(20);

/// Nothing took the connection.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreachable(String);
const MAX_KEY_FILE: u64 = 4096;

pub struct Remote {
    address: Address,
    authorization: Option<HeaderValue>,
    /// The host to ask a gateway for.
    on: Option<HeaderValue>,
    tls: Option<TlsConnector>,
}

#[derive(Debug)]
struct Address {
    secure: bool,
    authority: String,
    host: String,
    port: u16,
    /// Where a proxy has put the API.
    prefix: String,
}

impl Address {
    /// No message repeats the URL, which may have a key in it by mistake.
    fn parse(url: &str) -> Result<Self> {
        const FORM: &str =
            "--host or BROOD_HOST must be a URL such as https://example.com:7070 or http://127.0.0.1:7070";
        ensure!(
            !url.contains(['@', '?', '#']),
            "--host or BROOD_HOST takes no user or query; give the key in BROOD_API_KEY or --api-key-file"
        );
        let uri: Uri = url.trim().parse().ok().context(FORM)?;
        let (secure, usual_port) = match uri.scheme_str() {
            Some("https") => (true, 443),
            Some("http") => (false, 80),
            _ => bail!(FORM),
        };
        let authority = uri.authority().filter(|it| !it.host().is_empty()).context(FORM)?;
        let port =
            if authority.as_str() == authority.host() { Some(usual_port) } else { authority.port_u16() };
        Ok(Self {
            secure,
            authority: authority.to_string(),
            host: authority.host().trim_matches(['[', ']']).into(),
            port: port.context(FORM)?,
            prefix: uri.path().trim_end_matches('/').into(),
        })
    }
}

impl Remote {
    pub fn new(url: &str, options: &ConnectionOptions) -> Result<Self> {
        let address = Address::parse(url)?;
        let authorization = match (&options.api_key_file, std::env::var_os("BROOD_API_KEY")) {
            (Some(path), _) => {
                Some(key_from(path).with_context(|| format!("cannot read a key from {path:?}"))?)
            }
            (None, Some(key)) if !key.is_empty() => {
                Some(bearer(key.into_vec()).context("cannot use BROOD_API_KEY")?)
            }
            (None, _) => None,
        };
        let tls = address.secure.then(|| connector(options.ca_file.as_ref().map(Path::new))).transpose()?;
        let on =
            options.on.as_deref().map(str::parse).transpose().context("--on is not the name of a host")?;
        Ok(Self { address, authorization, on, tls })
    }

    pub fn request(&self, path: &str) -> request::Builder {
        let Address { authority, prefix, .. } = &self.address;
        let request = Request::builder().uri(format!("{prefix}{path}")).header(HOST, authority);
        let request = self.on.iter().fold(request, |request, name| request.header(HOST_HEADER, name));
        self.authorization.iter().fold(request, |request, value| request.header(AUTHORIZATION, value))
    }

    pub async fn connect(&self) -> Result<Box<dyn Duplex>> {
        let Address { authority, host, port, .. } = &self.address;
        let stream =
            within(CONNECT_TIMEOUT, TcpStream::connect((host.as_str(), *port))).await.map_err(|error| {
                Unreachable(format!(
                    "cannot reach the daemon at {authority}: {error}; check --host or BROOD_HOST"
                ))
            })?;
        // Keystrokes must not wait for each other, and a quiet command must notice that its host has gone.
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE)?;
        sockopt::set_tcp_keepintvl(&stream, KEEPALIVE)?;

        let Some(tls) = &self.tls else {
            if self.authorization.is_some() && !stream.peer_addr()?.ip().to_canonical().is_loopback() {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| {
                    show::notice(&format!("the API key goes to {authority} unencrypted; use https://"))
                });
            }
            return Ok(Box::new(stream));
        };
        let name = ServerName::try_from(host.clone()).with_context(|| format!("{host:?} is no host name"))?;
        let stream = within(HANDSHAKE_TIMEOUT, tls.connect(name, stream)).await.map_err(|error| {
            let advice = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) if error.to_string().contains("CaUsedAsEndEntity") => {
                    "make its certificate with `-addext basicConstraints=critical,CA:FALSE`"
                }
                Some(rustls::Error::InvalidCertificate(_)) => {
                    "its certificate must name it, and come from an authority in --ca-file or the system's roots"
                }
                _ => "does that port speak TLS?",
            };
            let message = format!("cannot set up TLS with {authority}: {error}; {advice}");
            match error.kind() {
                // It was queued on the socket of a process that has died.
                ConnectionReset | BrokenPipe | UnexpectedEof => Unreachable(message).into(),
                _ => anyhow!(message),
            }
        })?;
        Ok(Box::new(stream))
    }
}

async fn within<T>(limit: Duration, step: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| Err(io::Error::other(format!("no answer in {} s", limit.as_secs())));
    tokio::time::timeout(limit, step).await.unwrap_or_else(late)
}

fn key_from(path: &Path) -> Result<HeaderValue> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_KEY_FILE + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_KEY_FILE, "it is too long to be one");
    bearer(bytes)
}

fn bearer(mut text: Vec<u8>) -> Result<HeaderValue> {
    // PowerShell writes UTF-16, in which each character of a key has a zero beside it.
    if let [0xff, 0xfe, rest @ ..] | [0xfe, 0xff, rest @ ..] = &text[..] {
        text = rest.iter().copied().filter(|byte| *byte != 0).collect();
    }
    let key = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).trim_ascii();
    ensure!(
        !key.is_empty() && key.iter().all(u8::is_ascii_graphic),
        "it must hold one key, as `brood key create` prints it, and nothing else"
    );
    let mut value = HeaderValue::from_bytes(&[b"Bearer ", key].concat())?;
    value.set_sensitive(true);
    Ok(value)
}

fn connector(ca_file: Option<&Path>) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    if let Some(path) = ca_file {
        let certificates =
            CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        roots.add_parsable_certificates(
            certificates.with_context(|| format!("cannot read the CA file {path:?}"))?,
        );
        ensure!(!roots.is_empty(), "the CA file {path:?} holds no certificate in PEM form");
    } else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        ensure!(!roots.is_empty(), "this system has no root certificates; give --ca-file");
    }
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is what the daemon uses too")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_gives_a_host_a_port_and_a_prefix() {
        for (url, expected) in [
            ("https://example.com", (true, "example.com", 443, "")),
            ("http://127.0.0.1:7070/", (false, "127.0.0.1", 7070, "")),
            ("HTTPS://[::1]:1/brood/", (true, "::1", 1, "/brood")),
        ] {
            let it = Address::parse(url).unwrap();
            assert_eq!((it.secure, &*it.host, it.port, &*it.prefix), expected);
        }
        for url in [
            "",
            "a:7070",
            "tcp://a",
            "http://",
            "http://a:99999",
            "http://e2b_00@a",
            "http://a?e2b_00",
            "e2b_00",
        ] {
            assert!(!format!("{:#}", Address::parse(url).unwrap_err()).contains("e2b_"), "{url}");
        }
    }

    #[test]
    fn a_key_is_read_as_editors_write_it_and_is_never_repeated() {
        for text in
            [&b"e2b_0"[..], b"e2b_0\n", b"\xef\xbb\xbfe2b_0\r\n", b"\xff\xfee\x002\0b\0_\x000\0\r\0\n\0"]
        {
            assert_eq!(bearer(text.into()).unwrap(), "Bearer e2b_0");
        }
        for text in ["", "\n", "e2b_0\ne2b_1", "key = e2b_0"] {
            assert!(!format!("{:#}", bearer(text.into()).unwrap_err()).contains("e2b_"), "{text}");
        }
    }
}
