//! Who may use a sandbox's commands and files: whoever has its access token, or a URL that was signed with that.

use super::{FILES, HEALTH, Visit};
use crate::daemon::Daemon;
use crate::error::{bad_request, refuse};
use crate::lock;
use crate::previews::{Scope, Secret, is_same};
use anyhow::Result;
use axum::extract::Query;
use axum::http::{Method, header::AUTHORIZATION, request::Parts};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

/// How many sandboxes may be tried in a second, for all signed URLs that name none. Anybody can send those.
const MAX_TRIES: usize = 50_000;
/// Of a path or a user in a query, which each try hashes.
const MAX_QUERY_BYTES: usize = 16 << 10;

/// The second, and the tries so far in it.
#[derive(Default)]
pub struct Searches(Mutex<(u64, usize)>);

#[derive(Deserialize)]
struct Signed {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: Option<String>,
    signature_expiration: Option<u64>,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Signed {
    /// Tells whether it was signed with a token.
    fn checker(&self, method: &Method) -> impl Fn(&str) -> bool + use<> {
        let operation = if method == Method::POST { "write" } else { "read" };
        let start = Sha256::new_with_prefix(format!("{}:{operation}:{}:", self.path, self.username));
        let end = self.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
        let given = self.signature.as_ref().and_then(|text| text.strip_prefix("v1_"));
        let given = given.and_then(|text| BASE64_STANDARD_NO_PAD.decode(text).ok()).unwrap_or_default();
        move |token| is_same(&start.clone().chain_update(token).chain_update(&end).finalize(), &given)
    }
}

impl Visit {
    /// Without an `id`, only a signature can tell the sandbox.
    pub async fn admit(daemon: &Arc<Daemon>, id: Option<String>, head: &Parts) -> Result<Self> {
        if head.uri.query().is_some_and(|query| query.len() > MAX_QUERY_BYTES) {
            refuse!(TooLarge, "the query is over the limit of {MAX_QUERY_BYTES} bytes");
        }
        let Query(query) =
            Query::<Signed>::try_from_uri(&head.uri).map_err(|it| bad_request(it.body_text()))?;
        let is_signed = head.uri.path() == FILES && query.signature.is_some();
        if is_signed && query.signature_expiration.is_some_and(|time| time < now()) {
            refuse!(Unauthorized, "the signature has expired");
        }
        let is_signed_with = query.checker(&head.method);
        let id = match id {
            Some(id) => {
                daemon.sandboxes.look(&id, |_| ())?;
                let (secret, token) = (Secret::of(daemon, &id).await?, head.headers.get("x-access-token"));
                let may_pass = head.uri.path() == HEALTH
                    || token.is_some_and(|token| secret.accepts(Scope::Envd, &id, token))
                    || (is_signed && is_signed_with(&secret.token(Scope::Envd, &id)));
                may_pass.then_some(id)
            }
            None if is_signed => search(daemon, is_signed_with).await?,
            None => None,
        };
        let Some(id) = id else {
            refuse!(
                Unauthorized,
                "this takes the sandbox's access token or a signed URL, under a key that still stands"
            );
        };
        // A header could otherwise change the user that was signed for.
        let user = if head.uri.path() == FILES { Some(query.username) } else { basic_user(head) };
        Ok(Self { daemon: daemon.clone(), id, user })
    }
}

fn basic_user(head: &Parts) -> Option<String> {
    let encoded = head.headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
    let pair = BASE64_STANDARD.decode(encoded).ok()?;
    Some(String::from_utf8_lossy(&pair).rsplit_once(':')?.0.into())
}

async fn search(daemon: &Daemon, is_signed_with: impl Fn(&str) -> bool) -> Result<Option<String>> {
    let is_spent = |tries: usize| {
        let (second, spent) = &mut *lock(&daemon.e2b.searches.0);
        *spent = tries + if std::mem::replace(second, now()) == now() { *spent } else { 0 };
        *spent > MAX_TRIES
    };
    if is_spent(0) {
        refuse!(AtCapacity, "too many signed URLs have arrived in this second");
    }
    let (mut by_owner, mut seen) = (BTreeMap::<_, Vec<_>>::new(), 0);
    daemon.sandboxes.each(|it| {
        seen += 1;
        if it.state.is_alive() {
            by_owner.entry(it.owner.clone()).or_default().push(it.id.clone());
        }
    });
    is_spent(seen);
    for (owner, ids) in by_owner {
        let secret =
            Secret::of_key(daemon, owner.and_then(|name| daemon.keys.named(&name)).as_deref()).await?;
        if let Some(id) = ids.into_iter().find(|id| is_signed_with(&secret.token(Scope::Envd, id))) {
            return Ok(Some(id));
        }
    }
    Ok(None)
}
