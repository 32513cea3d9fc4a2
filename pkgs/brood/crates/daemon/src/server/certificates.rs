//! What the sockets named `tls` and `fleet` show to their clients.

use crate::fleet::Identity;
use crate::http::pem::{provider, read_certificates, read_key};
use brood_config::Config;
use brood_core::support::blocking;
use brood_core::{Context, Error, Result, refuse};
use std::sync::Arc;
use tokio_rustls::TlsAcceptor;

pub struct Certificates {
    pub api: Option<TlsAcceptor>,
    pub fleet: Option<Arc<Identity>>,
}

impl Certificates {
    /// Reads the files on another thread, and gives the configuration back.
    pub async fn load(config: Config) -> Result<(Config, Arc<Self>)> {
        blocking(move || {
            let api = load_tls(&config)?;
            let fleet = config.fleet.as_ref().map(Identity::load).transpose()?.map(Arc::new);
            Ok((config, Arc::new(Self { api, fleet })))
        })
        .await
    }
}

fn load_tls(config: &Config) -> Result<Option<TlsAcceptor>> {
    let (chain, key) = match (&config.tls_certificate, &config.tls_key) {
        (Some(certificate), Some(key)) => (read_certificates(certificate)?, read_key(key)?),
        (None, None) => return Ok(None),
        _ => refuse!(Internal, "tls_certificate and tls_key go together"),
    };
    let server = rustls::ServerConfig::builder_with_provider(provider());
    let server = server.with_safe_default_protocol_versions().map_err(Error::internal)?;
    let server = server.with_no_client_auth().with_single_cert(chain, key);
    let mut server = server.map_err(Error::internal).context("tls_key does not suit tls_certificate")?;
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Some(Arc::new(server).into()))
}
