//! Who may use a sandbox's commands and files: whoever has its access token, or a URL that was signed with that.

use super::messages::transfer::SignedQuery;
use super::protocol::{FILES, HEALTH};
use super::visit::Visit;
use axum::extract::Query;
use axum::http::{Method, header::AUTHORIZATION, request::Parts};
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use brood_core::host::tokens::{Scope, is_same};
use brood_core::support::lock;
use brood_core::{Core, Error, Result, refuse};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

/// Anybody can send a signed URL that names no sandbox, so all of those may try only this many sandboxes in a second.
const MAX_TRIES: usize = 50_000;
/// A query is bounded because its path and its user are hashed before the request is trusted.
const MAX_QUERY_BYTES: usize = 16 << 10;

/// Counts the sandboxes that searches for a signature have tried in the current second.
#[derive(Default)]
pub struct Searches(Mutex<Tally>);

#[derive(Default)]
struct Tally {
    second: u64,
    tries: usize,
}

impl Searches {
    /// Adds to the tries of this second, and returns their total.
    fn count(&self, tries: usize) -> usize {
        let mut tally = lock(&self.0);
        let second = now();
        if tally.second != second {
            *tally = Tally { second, tries: 0 };
        }
        tally.tries += tries;
        tally.tries
    }
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// Returns a function that says whether the query was signed with a given access token.
fn signature_checker(query: &SignedQuery, method: &Method) -> impl Fn(&str) -> bool + use<> {
    let operation = if method == Method::POST { "write" } else { "read" };
    let start = Sha256::new_with_prefix(format!("{}:{operation}:{}:", query.path, query.username));
    let end = query.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
    let given = query.signature.as_ref().and_then(|text| text.strip_prefix("v1_"));
    let given = given.and_then(|text| BASE64_STANDARD_NO_PAD.decode(text).ok()).unwrap_or_default();
    move |token| is_same(&start.clone().chain_update(token).chain_update(&end).finalize(), &given)
}

impl Visit {
    /// Lets a request in, or refuses it. Without an `id`, only a signature can tell the sandbox.
    pub async fn admit(
        core: &Arc<Core>,
        searches: &Searches,
        id: Option<String>,
        head: &Parts,
    ) -> Result<Self> {
        if head.uri.query().is_some_and(|query| query.len() > MAX_QUERY_BYTES) {
            refuse!(TooLarge, "the query is over the limit of {MAX_QUERY_BYTES} bytes");
        }
        let Query(query) =
            Query::<SignedQuery>::try_from_uri(&head.uri).map_err(|it| Error::bad_request(it.body_text()))?;
        let is_signed = head.uri.path() == FILES && query.signature.is_some();
        if is_signed && query.signature_expiration.is_some_and(|time| time < now()) {
            // Clients compare these words with envd's.
            refuse!(Unauthorized, "signature is already expired");
        }
        let is_signed_with = signature_checker(&query, &head.method);
        let id = match id {
            Some(id) => {
                core.sandbox(&id)?;
                let signer = core.signer_for(&id).await?;
                let token = head.headers.get("x-access-token");
                let may_pass = head.uri.path() == HEALTH
                    || token.is_some_and(|token| signer.accepts(Scope::Envd, &id, token.as_bytes()))
                    || (is_signed && is_signed_with(&signer.token(Scope::Envd, &id)));
                may_pass.then_some(id)
            }
            None if is_signed => search(core, searches, is_signed_with).await?,
            None => None,
        };
        let Some(id) = id else {
            refuse!(
                Unauthorized,
                "this takes the sandbox's access token or a signed URL, under a key that still stands"
            );
        };
        // A transfer takes its user from the query, because a header could change the user that was signed for.
        let user = if head.uri.path() == FILES { Some(query.username) } else { basic_user(head) };
        Ok(Self { core: core.clone(), id, user })
    }
}

/// The SDKs name the user of a Connect call in Basic authentication, with no password.
fn basic_user(head: &Parts) -> Option<String> {
    let encoded = head.headers.get(AUTHORIZATION)?.as_bytes().strip_prefix(b"Basic ")?;
    let pair = BASE64_STANDARD.decode(encoded).ok()?;
    Some(String::from_utf8_lossy(&pair).rsplit_once(':')?.0.into())
}

/// Finds the sandbox whose access token made a signature.
async fn search(
    core: &Core,
    searches: &Searches,
    is_signed_with: impl Fn(&str) -> bool,
) -> Result<Option<String>> {
    if searches.count(0) > MAX_TRIES {
        refuse!(AtCapacity, "too many signed URLs have arrived in this second");
    }
    let mut by_owner = BTreeMap::<_, Vec<_>>::new();
    let mut seen = 0;
    core.sandboxes.registry.each(|it| {
        seen += 1;
        if it.is_alive() {
            by_owner.entry(it.profile.owner.clone()).or_default().push(it.id().to_owned());
        }
    });
    searches.count(seen);
    for (owner, ids) in by_owner {
        let api_key = owner.and_then(|name| core.host.keys.named(&name));
        let signer = core.host.tokens.signer(api_key.as_deref()).await?;
        if let Some(id) = ids.into_iter().find(|id| is_signed_with(&signer.token(Scope::Envd, id))) {
            return Ok(Some(id));
        }
    }
    Ok(None)
}
