//! Whose certificates a pull trusts.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use std::path::Path;
use std::sync::LazyLock;
use std::{fs, io};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

static SYSTEM_ROOTS: LazyLock<RootCertStore> = LazyLock::new(|| {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots
});

/// Trusts the system's authorities and those in `ca_file`.
///
/// reqwest's own set-up would read the system's certificates again for each client, and needs a provider of
/// cryptography that is installed for the whole process.
pub fn config(ca_file: Option<&Path>) -> io::Result<ClientConfig> {
    let mut roots = SYSTEM_ROOTS.clone();
    if let Some(path) = ca_file {
        let text = fs::read(path)?;
        let pem = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text);
        let certificates = CertificateDer::pem_slice_iter(pem).map_while(Result::ok);
        let (added, _ignored) = roots.add_parsable_certificates(certificates);
        if added == 0 {
            return Err(io::Error::other("it holds no certificate in PEM form"));
        }
    }
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, but it is what the daemon uses too")]
    let provider = rustls::crypto::ring::default_provider();
    Ok(ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth())
}
