//! A volume's token, which is `HOST.KEY.SIGNATURE`.
//!
//! A gateway finds the host by the first part. The signature covers the volume's name and identity and is the key's,
//! so the token ends with either of them, and none is stored.

use super::content::CONTENT;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use brood_api::ErrorCode;
use brood_core::host::keys::{ActiveKey, Caller};
use brood_core::host::tokens::{Scope, is_same};
use brood_core::sandbox::volume_content::Grant;
use brood_core::{Core, Error, Result};
use percent_encoding::percent_decode_str;
use std::sync::Arc;

/// Returns what the key may do with the volume that it calls `name`, and the token that stands for that.
pub async fn issue(core: &Core, key: &Arc<ActiveKey>, name: &str) -> Result<(Grant, String)> {
    let caller = Caller::Key(key.clone());
    let volume = caller.qualify(name);
    let identity = core.host.volumes.identity(&volume)?;
    let signer = core.host.tokens.signer(Some(key)).await?;
    let signed_text = format!("{} {volume} {identity}", key.about.name);
    let signature = signer.token(Scope::Volume, &signed_text);
    let token = format!("{}.{}.{signature}", core.host.id, key.about.name);
    Ok((Grant { caller, volume, identity }, token))
}

/// Checks the token of a request for a volume's files. Each refusal is the same, so none tells which names exist.
pub async fn admit(core: &Core, head: &Parts) -> Result<(Arc<ActiveKey>, Grant)> {
    let refusal =
        || Error::new(ErrorCode::Unauthorized, "the volume's token is wrong, or its volume or key is gone");
    let given = bearer(head).ok_or_else(refusal)?;
    let key = key_name(given).and_then(|name| core.host.keys.named(name)).ok_or_else(refusal)?;
    match issue(core, &key, &volume_name(head)).await {
        Ok((grant, token)) if is_same(token.as_bytes(), given.as_bytes()) => Ok((key, grant)),
        Err(error) if error.code != ErrorCode::NotFound => Err(error),
        _ => Err(refusal()),
    }
}

fn volume_name(head: &Parts) -> String {
    let after_prefix = head.uri.path().trim_start_matches(CONTENT);
    let encoded = after_prefix.split('/').next().unwrap_or_default();
    percent_decode_str(encoded).decode_utf8_lossy().into_owned()
}

fn bearer(head: &Parts) -> Option<&str> {
    let header = head.headers.get(AUTHORIZATION)?.to_str().ok()?;
    let (scheme, token) = header.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then_some(token.trim())
}

/// A key's name may have dots of its own.
fn key_name(token: &str) -> Option<&str> {
    let (_host, rest) = token.split_once('.')?;
    let (name, _signature) = rest.rsplit_once('.')?;
    Some(name)
}
