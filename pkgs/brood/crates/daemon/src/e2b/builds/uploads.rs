//! The archives that builds copy from. A client sends each with no API key, to a URL that it has just been given.

use crate::api::extract::{Path, chunks};
use crate::api::{Answer, Shared, Who};
use crate::error::refuse;
use crate::gate::{Door, Visitor};
use crate::keys::Caller;
use crate::lock;
use crate::previews::is_same;
use crate::uploads::Archive;
use anyhow::Result;
use axum::http::{HeaderMap, StatusCode, header::HOST};
use axum::{Extension, Json};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

pub const UPLOADS: &str = "/template-files/";
const MAX_OF_A_KEY: usize = 256;
const MAX_HASH: usize = 128;

/// A key's name, and its client's hash of the files.
type Name = (Option<String>, String);

struct Upload {
    caller: Caller,
    /// Of its URL.
    token: String,
    /// One request at a time sends it.
    turn: Arc<tokio::sync::Mutex<()>>,
    archive: Option<Archive>,
}

#[derive(Default)]
pub struct Uploads(Mutex<BTreeMap<Name, Upload>>);

impl Uploads {
    pub fn forget(&self, owner: &Option<String>) {
        lock(&self.0).retain(|(theirs, _), _| theirs != owner);
    }

    pub fn open(&self, owner: &Option<String>, hashes: BTreeSet<String>) -> Result<Vec<(String, Archive)>> {
        let uploads = lock(&self.0);
        let open = |hash: String| match uploads
            .get(&(owner.clone(), hash.clone()))
            .and_then(|it| it.archive.as_ref())
        {
            Some(archive) => Ok((hash, archive.clone())),
            None => refuse!(BadRequest, "the files with the hash {hash:?} have not been uploaded"),
        };
        hashes.into_iter().map(open).collect()
    }
}

pub async fn upload_link(
    daemon: Shared,
    caller: Who,
    visitor: Extension<Arc<Visitor>>,
    Path([_, hash]): Path<[String; 2]>,
    headers: HeaderMap,
) -> Answer<(StatusCode, Json<Value>)> {
    let (builds, owner, text) =
        (&daemon.e2b.builds, caller.owner(), |name: &str| headers.get(name)?.to_str().ok());
    let Some(host) = text(HOST.as_str()).filter(|_| hash.len() <= MAX_HASH) else {
        refuse!(BadRequest, "the request names no host, or the hash is over {MAX_HASH} bytes");
    };
    if !builds.is_waiting(&owner) {
        refuse!(NotFound, "the key has no build that waits for files");
    }
    let (mut uploads, name) = (lock(&builds.uploads.0), (owner, hash));
    if !uploads.contains_key(&name)
        && uploads.keys().filter(|(owner, _)| *owner == name.0).count() >= MAX_OF_A_KEY
    {
        refuse!(OverQuota, "the key's builds are waiting with their limit of {MAX_OF_A_KEY} archives");
    }
    // A gateway finds the host from its start.
    let token = format!("{}{}", daemon.host_id, crate::random_hex::<20>());
    let upload = uploads.entry(name).or_insert(Upload {
        caller: caller.0,
        token,
        turn: Arc::default(),
        archive: None,
    });
    let scheme = if visitor.door == Door::Tls || text("x-forwarded-proto") == Some("https") {
        "https"
    } else {
        "http"
    };
    let url = format!("{scheme}://{host}{UPLOADS}{}", upload.token);
    Ok((StatusCode::CREATED, Json(json!({"present": upload.archive.is_some(), "url": url}))))
}

pub async fn upload(daemon: Shared, Path(token): Path<String>, body: axum::body::Body) -> Answer<StatusCode> {
    let uploads = &daemon.e2b.builds.uploads.0;
    let claim = |(name, upload): (&Name, &Upload)| {
        is_same(upload.token.as_bytes(), token.as_bytes())
            .then(|| (name.clone(), upload.caller.clone(), upload.turn.clone()))
    };
    let Some((name, caller, turn)) = lock(uploads).iter().find_map(claim) else {
        refuse!(Unauthorized, "no build is waiting for files at this URL");
    };
    let _turn = turn.lock().await;
    let archive = tokio::select! {
        biased;
        () = caller.revoked() => refuse!(Unauthorized, "the build's key was revoked"),
        received = daemon.uploads.store(chunks(body), &daemon, caller.tenant()) => received?,
    };
    match lock(uploads).get_mut(&name) {
        Some(upload) => upload.archive = Some(archive),
        None => refuse!(NotFound, "the key has no build that waits for files"),
    }
    Ok(StatusCode::OK)
}
