//! Reading the certificates and keys that the configuration names.

use brood_core::host::settings::read_text;
use brood_core::{Context, Result};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use std::path::Path;
use std::sync::Arc;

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
