//! Connections: which addresses a tenant may reach, and whom TLS trusts.

use crate::fault::{Fault, quote};
use crate::url::Url;
use crate::{Access, blocking};
use brood_api::{name, policy};
use brood_config::Registry;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rustls::pki_types::{CertificateDer, ServerName, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

const MAX_ADDRESSES: usize = 16;
/// The head start that each of a host's addresses has on the next.
const STAGGER: Duration = Duration::from_millis(250);

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

fn table<'a>(access: &Access<'a>, url: &Url) -> Option<&'a Registry> {
    [url.authority(), url.with_port()]
        .iter()
        .find_map(|host| access.registries.get(&name::registry(host).ok()?))
}

/// `vouched` is for a mirror that is being used as one.
pub async fn connect(access: &Access<'_>, url: &Url, vouched: bool) -> Result<Box<dyn Duplex>, Fault> {
    let (host, table, limit) = (url.authority(), table(access, url), access.timeout);
    let unreachable = |why: String| {
        Fault::Unreachable(format!("cannot reach {host}: {why}; check the name and the host's network"))
    };
    let silence = format!("it sent nothing for {limit:?}");
    let found = timeout(limit, lookup_host((url.host(), url.port))).await;
    let found = found.map_err(|_| unreachable(format!("DNS sent nothing for {limit:?}")))?;
    let mut addresses: Vec<_> =
        found.map_err(|error| unreachable(error.to_string()))?.take(MAX_ADDRESSES).collect();
    if access.tenant.is_some() && !vouched && !table.is_some_and(|table| table.for_all_keys) {
        addresses.retain(|address| is_public(address.ip()) && !is_ours(address.ip()));
        if addresses.is_empty() {
            return Err(Fault::Forbidden(format!(
                "{host} is at a private address, which only an admin's key may pull from, \
                 unless [registries.\"{host}\"] has for_all_keys"
            )));
        }
    }
    let stream =
        timeout(limit, first_to_answer(addresses)).await.map_err(|_| unreachable(silence.clone()))?;
    let stream = stream.map_err(|error| unreachable(error.to_string()))?;
    if !url.secure {
        return Ok(Box::new(stream));
    }

    let ca_file = table.and_then(|table| table.ca_file.clone());
    let tls = blocking(move || connector(ca_file.as_deref())).await;
    let tls = tls.map_err(|error| Fault::Lasting(format!("cannot use the ca_file of {host}: {error}")))?;
    let name = ServerName::try_from(url.host().to_owned()).map_err(|error| unreachable(error.to_string()))?;
    let error = match timeout(limit, tls.connect(name, stream)).await {
        Ok(Ok(stream)) => return Ok(Box::new(stream)),
        Ok(Err(error)) => error,
        Err(_) => return Err(unreachable(silence)),
    };
    let failed = format!("cannot set up TLS with {host}: {}", quote(&error.to_string()));
    Err(match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => Fault::Lasting(format!(
            "{failed}; its certificate must name it, and come from the system's authorities \
             or the ca_file in [registries.\"{host}\"]"
        )),
        _ => Fault::Unreachable(format!("{failed}; for plain HTTP, set insecure in [registries.\"{host}\"]")),
    })
}

async fn first_to_answer(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut attempts = FuturesUnordered::new();
    for (place, address) in (0..).zip(addresses) {
        attempts.push(async move {
            sleep(STAGGER * place).await;
            TcpStream::connect(address).await
        });
    }
    let mut first_error = None;
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| io::Error::other("it has no address")))
}

fn is_public(ip: IpAddr) -> bool {
    let embedded = |high: u16, low: u16| Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into();
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            !policy::PRIVATE.iter().chain(&policy::UNREACHABLE).any(|range| range.contains(&ip))
        }
        IpAddr::V6(ip) => match ip.segments() {
            // NAT64 and 6to4 lead to the IPv4 address that they hold.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_public(embedded(high, low)) && !is_ours(embedded(high, low))
            }
            // Teredo hides it.
            [0x2001, 0, ..] => false,
            [first, ..] => first & 0xe000 == 0x2000,
        },
    }
}

/// In doubt, as when descriptors run out, an address counts as this host's.
fn is_ours(ip: IpAddr) -> bool {
    !UdpSocket::bind((ip.to_canonical(), 0))
        .is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

fn connector(ca_file: Option<&Path>) -> io::Result<TlsConnector> {
    static SYSTEM: LazyLock<RootCertStore> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots
    });
    let mut roots = SYSTEM.clone();
    if let Some(path) = ca_file {
        let pem = std::fs::read(path)?;
        let pem = pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem);
        if roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem).map_while(Result::ok)).0 == 0 {
            return Err(io::Error::other("it holds no certificate in PEM form"));
        }
    }
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is what the daemon uses too")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}
