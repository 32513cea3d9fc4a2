//! Mutual TLS: the fleet's authority vouches for both ends.

use crate::http::pem::{provider, read_certificates, read_key};
use anyhow::{Context, Result};
use brood_config::fleet::Fleet;
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use std::sync::Arc;
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// A connection that asks for this in its handshake gets one line, as HAProxy's agent check expects.
pub const WEIGHT_PROTOCOL: &[u8] = b"brood-weight";

pub struct Identity {
    pub acceptor: TlsAcceptor,
    pub connector: TlsConnector,
}

impl Identity {
    pub fn load(fleet: &Fleet) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        for certificate in read_certificates(&fleet.ca)? {
            roots.add(certificate).context("fleet.ca holds a certificate that cannot be an authority")?;
        }
        let (roots, chain, key) =
            (Arc::new(roots), read_certificates(&fleet.certificate)?, read_key(&fleet.key)?);
        const MISMATCH: &str = "fleet.key does not suit fleet.certificate";
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider()).build()?;
        let server = ServerConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
        let server = server.with_client_cert_verifier(clients);
        let mut server = server.with_single_cert(chain.clone(), key.clone_key()).context(MISMATCH)?;
        server.alpn_protocols = vec![b"http/1.1".into(), WEIGHT_PROTOCOL.into()];
        let client = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13])?;
        let client =
            client.with_root_certificates(roots).with_client_auth_cert(chain, key).context(MISMATCH)?;
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }
}
