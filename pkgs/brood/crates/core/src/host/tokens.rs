//! The tokens that open one sandbox or volume to somebody who has no API key. Each is an HMAC, so none is stored.

use super::keys::ActiveKey;
use crate::error::Result;
use crate::state::db::Db;
use hmac::{Hmac, Mac};
use sha2::{Digest, Sha256};
use tokio::sync::OnceCell;

pub struct Tokens {
    db: Db,
    /// It is read when the first token is made or checked.
    host_secret: OnceCell<String>,
}

/// Signs the tokens of one key's sandboxes. They end with that key, even if a later one takes its name.
#[derive(Clone)]
pub struct Signer(String);

/// What a token opens that lasts as long as its sandbox or volume. The variant's name is part of what is signed.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// Commands and files.
    Envd,
    /// The previews of all ports.
    Traffic,
    /// A volume's files.
    Volume,
}

impl Tokens {
    pub fn new(db: Db) -> Self {
        Self { db, host_secret: OnceCell::new() }
    }

    pub async fn signer(&self, owner: Option<&ActiveKey>) -> Result<Signer> {
        let secret = self.host_secret.get_or_try_init(|| self.db.preview_secret()).await?;
        Ok(Signer(format!("{secret}{}", owner.map_or("", |key| &key.salt))))
    }
}

impl Signer {
    fn mac(&self, message: String) -> Hmac<Sha256> {
        Hmac::new_from_slice(self.0.as_bytes()).expect("HMAC takes a key of any length").chain_update(message)
    }

    pub fn token(&self, scope: Scope, id: &str) -> String {
        hex::encode(self.mac(format!("{scope:?} {id}")).finalize().into_bytes())
    }

    pub fn accepts(&self, scope: Scope, id: &str, token: &[u8]) -> bool {
        is_same(token, self.token(scope, id).as_bytes())
    }

    fn preview_mac(&self, id: &str, port: u16, expiry_ms: u64) -> Hmac<Sha256> {
        self.mac(format!("preview {id} {port} {expiry_ms}"))
    }

    /// A token for one port, until that many milliseconds after the epoch.
    pub fn preview_token(&self, id: &str, port: u16, expiry_ms: u64) -> String {
        format!("{expiry_ms}.{}", hex::encode(self.preview_mac(id, port, expiry_ms).finalize().into_bytes()))
    }

    /// Returns when the token expires, if it is one of ours for this port.
    pub fn preview_expiry(&self, id: &str, port: u16, token: &str) -> Option<u64> {
        let (expiry, signature) = token.split_once('.')?;
        let expiry_ms = expiry.parse().ok()?;
        self.preview_mac(id, port, expiry_ms).verify_slice(&hex::decode(signature).ok()?).ok()?;
        Some(expiry_ms)
    }
}

/// Compares two secrets in a time that tells nothing of either.
pub fn is_same(a: &[u8], b: &[u8]) -> bool {
    Sha256::digest(a) == Sha256::digest(b)
}

#[test]
fn a_preview_token_is_good_for_one_port_of_one_sandbox_and_one_expiry() {
    let signer = Signer("secret".into());
    let token = signer.preview_token("a", 80, 7);
    assert_eq!(signer.preview_expiry("a", 80, &token), Some(7));
    assert_eq!(signer.preview_expiry("a", 81, &token), None);
    assert_eq!(signer.preview_expiry("b", 80, &token), None);
    for forged in [&token.replacen('7', "8", 1), &token[..token.len() - 2], "7.", ""] {
        assert_eq!(signer.preview_expiry("a", 80, forged), None, "{forged}");
    }
    assert_eq!(Signer("another".into()).preview_expiry("a", 80, &token), None);
}
