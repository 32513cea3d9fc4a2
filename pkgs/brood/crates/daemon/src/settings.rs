//! The configuration with all that it refers to, which a reload replaces in one step.

use crate::error::blocking;
use crate::fleet::Identity;
use crate::guest::Guest;
use crate::placement::Topology;
use anyhow::{Context, Result, anyhow};
use brood_api::Env;
use brood_api::limits::{self, MAX_ENV_BYTES};
use brood_config::Config;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

pub struct Settings {
    pub config: Config,
    pub guest: Arc<Guest>,
    pub topology: Topology,
    /// By template.
    pub secrets: BTreeMap<String, Env>,
    pub tls: Option<TlsAcceptor>,
    /// In a fleet.
    pub identity: Option<Identity>,
}

/// The settings now in force.
#[derive(Clone)]
pub struct Live(pub watch::Receiver<Arc<Settings>>);

impl Live {
    pub fn now(&self) -> Arc<Settings> {
        self.0.borrow().clone()
    }
}

impl Settings {
    pub async fn load(config: Config) -> Result<Arc<Self>> {
        blocking(move || {
            let mut secrets = BTreeMap::new();
            for (name, template) in &config.templates {
                let env =
                    read_secrets(&template.secret_env).with_context(|| format!("the template {name}"))?;
                secrets.insert(name.clone(), env);
            }
            Ok(Arc::new(Self {
                guest: Arc::new(Guest::load(&config)?),
                topology: Topology::read(&config.worker_cpus)?,
                tls: load_tls(&config)?,
                identity: config.fleet.as_ref().map(Identity::load).transpose()?,
                config,
                secrets,
            }))
        })
        .await
    }
}

/// A relative path is a systemd credential.
pub fn locate(name: &Path) -> Result<PathBuf> {
    let folder = || std::env::var_os("CREDENTIALS_DIRECTORY").context("the unit has no LoadCredential=");
    Ok(if name.is_absolute() { name.into() } else { PathBuf::from(folder()?).join(name) })
}

fn read_text(name: &Path, limit: usize) -> Result<String> {
    let text = std::io::read_to_string(std::fs::File::open(locate(name)?)?.take(limit as u64))?;
    // Editors and `echo` add these, and they are never part of a secret.
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}

fn read_pem(path: &Path) -> Result<String> {
    read_text(path, 1 << 20).with_context(|| format!("cannot read {}", path.display()))
}

pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(read_pem(path)?.as_bytes()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    chain.with_context(|| format!("{} holds no certificate in PEM", path.display()))
}

pub fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let key = PrivateKeyDer::from_pem_slice(read_pem(path)?.as_bytes()).ok();
    key.with_context(|| format!("{} holds no unencrypted private key in PEM", path.display()))
}

#[allow(
    deprecated,
    reason = "the other provider needs CMake to build; this one lacks only post-quantum key exchange"
)]
pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn load_tls(config: &Config) -> Result<Option<TlsAcceptor>> {
    let (chain, key) = match (&config.tls_certificate, &config.tls_key) {
        (Some(certificate), Some(key)) => (read_certificates(certificate)?, read_key(key)?),
        (None, None) => return Ok(None),
        _ => anyhow::bail!("tls_certificate and tls_key go together"),
    };
    let server = rustls::ServerConfig::builder_with_provider(provider());
    let server =
        server.with_safe_default_protocol_versions()?.with_no_client_auth().with_single_cert(chain, key);
    let mut server = server.context("tls_key does not suit tls_certificate")?;
    server.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Some(Arc::new(server).into()))
}

fn read_secrets(credentials: &Env) -> Result<Env> {
    let read = |name: &str| read_text(name.as_ref(), 2 * MAX_ENV_BYTES);
    let values = credentials.iter().map(|(variable, name)| {
        Ok((variable.clone(), read(name).with_context(|| format!("cannot read the credential {name}"))?))
    });
    let env = values.collect::<Result<_>>()?;
    limits::env(&env).map(|()| env).map_err(|why| anyhow!(why))
}
