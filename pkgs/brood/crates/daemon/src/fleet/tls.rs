//! Mutual TLS: the fleet's authority vouches for both ends.

use crate::http::pem::{provider, read_certificates, read_key};
use brood_config::fleet::Fleet;
use brood_core::{Context, Error, Result};
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::sync::Arc;
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// A connection that asks for this in its handshake gets one line, as HAProxy's agent check expects.
pub const WEIGHT_PROTOCOL: &[u8] = b"brood-weight";

const MISMATCH: &str = "fleet.key does not suit fleet.certificate";

/// What this host shows to the fleet, as a server and as a client.
pub struct Identity {
    pub acceptor: TlsAcceptor,
    pub connector: TlsConnector,
}

impl Identity {
    pub fn load(fleet: &Fleet) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in read_certificates(&fleet.ca)? {
            roots
                .add(certificate)
                .map_err(Error::internal)
                .context("fleet.ca holds a certificate that cannot be an authority")?;
        }
        let roots = Arc::new(roots);
        let chain = read_certificates(&fleet.certificate)?;
        let key = read_key(&fleet.key)?;

        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider())
            .build()
            .map_err(Error::internal)?;
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(Error::internal)?
            .with_client_cert_verifier(clients)
            .with_single_cert(chain.clone(), key.clone_key())
            .map_err(Error::internal)
            .context(MISMATCH)?;
        server.alpn_protocols = vec![b"http/1.1".into(), WEIGHT_PROTOCOL.into()];

        let client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])
            .map_err(Error::internal)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)
            .map_err(Error::internal)
            .context(MISMATCH)?;
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }
}
