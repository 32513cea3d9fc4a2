//! Image archives that clients send because the daemon cannot read their files.

use crate::error::{Context, Result};
use crate::host::Host;
use crate::host::quotas::{Amounts, Intent, Ledger, Reservation};
use crate::refuse;
use crate::support::{lock, random_hex};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use tokio::io::AsyncWriteExt;

const PREFIX: &str = "upload:";
const MAX_BYTES: u64 = 32 << 30;
const MAX_WAITING: usize = 64;
/// How many of the waiting uploads may be of one key that is not an admin's.
const MAX_OF_A_KEY: usize = 4;
/// How long an upload waits for its build, and how long its body may stay silent.
const LIFETIME: Duration = Duration::from_mins(10);
/// A key's quota is charged in such steps.
const STEP_MIB: u64 = 16;

/// A stored upload. It counts against its key's quota until its last copy is dropped.
#[derive(Clone)]
pub struct Archive {
    pub file: Arc<File>,
    _charged: Vec<Reservation>,
}

/// An archive that a build has taken.
pub struct Uploaded {
    pub file: File,
    /// Which of its images to use.
    pub tag: Option<String>,
}

/// An archive that no build has taken yet, with its place.
type Waiting = (Archive, Arc<Option<String>>);

pub struct Uploads {
    host: Arc<Host>,
    ledger: Arc<Ledger>,
    /// Whose each upload is, from its first byte until it is taken.
    places: Mutex<Vec<Weak<Option<String>>>>,
    /// The files have no names, so they vanish with their entries or with the daemon.
    waiting: Arc<Mutex<HashMap<String, Waiting>>>,
}

impl Uploads {
    pub fn new(host: Arc<Host>, ledger: Arc<Ledger>) -> Self {
        Self { host, ledger, places: Mutex::default(), waiting: Arc::default() }
    }

    fn take_place(&self, tenant: Option<&str>) -> Result<Arc<Option<String>>> {
        let mut places = lock(&self.places);
        let place = Arc::new(tenant.map(String::from));
        places.retain(|other| other.strong_count() > 0);
        if places.len() >= MAX_WAITING {
            refuse!(AtCapacity, "{MAX_WAITING} uploads are waiting for their builds");
        }
        let of_this_key = places.iter().filter_map(Weak::upgrade).filter(|other| *other == place).count();
        if tenant.is_some() && of_this_key >= MAX_OF_A_KEY {
            refuse!(OverQuota, "{MAX_OF_A_KEY} of the key's uploads are waiting for their builds");
        }
        places.push(Arc::downgrade(&place));
        Ok(place)
    }

    /// Stores an upload for a later build, and returns the reference by which that names it.
    pub async fn receive(
        &self,
        body: impl Stream<Item = Result<Bytes>> + Unpin,
        tenant: Option<&str>,
    ) -> Result<String> {
        let place = self.take_place(tenant)?;
        let archive = self.store(body, tenant).await?;
        let waiting = self.waiting.clone();
        let id = random_hex::<16>();
        lock(&waiting).insert(id.clone(), (archive, place));
        let reference = format!("{PREFIX}{id}");
        tokio::spawn(async move {
            tokio::time::sleep(LIFETIME).await;
            lock(&waiting).remove(&id);
        });
        Ok(reference)
    }

    /// Stores a body in a file with no name. The caller limits how many it keeps.
    pub async fn store(
        &self,
        mut body: impl Stream<Item = Result<Bytes>> + Unpin,
        tenant: Option<&str>,
    ) -> Result<Archive> {
        let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(self.host.store.scratch())?);
        let mut length = 0;
        let mut charged = Vec::new();
        let charge = |mib| {
            self.ledger.reserve(Intent { is_written: true, ..Intent::new(tenant, Amounts::storage(mib)) })
        };
        loop {
            let Ok(chunk) = tokio::time::timeout(LIFETIME, body.next()).await else {
                refuse!(BadRequest, "the upload has stalled for {} minutes", LIFETIME.as_secs() / 60);
            };
            let Some(chunk) = chunk.transpose()? else { break };
            length += chunk.len() as u64;
            if length > MAX_BYTES {
                refuse!(TooLarge, "the upload is over the limit of {} GiB", MAX_BYTES >> 30);
            }
            if (length >> 20) / STEP_MIB > charged.len() as u64 {
                charged.push(charge(STEP_MIB)?);
            }
            self.host.capacity.check_disk()?;
            file.write_all(&chunk).await.context("cannot store the upload")?;
        }
        file.flush().await.context("cannot store the upload")?;
        charged.push(charge((length >> 20) % STEP_MIB)?);
        Ok(Archive { file: file.into_std().await.into(), _charged: charged })
    }

    /// Takes the upload that a reference names. Returns `None` if the reference is of another kind.
    pub fn take(&self, reference: &str) -> Result<Option<Uploaded>> {
        let Some(rest) = reference.strip_prefix(PREFIX) else { return Ok(None) };
        let (id, tag) = match rest.split_once(':') {
            Some((id, tag)) => (id, Some(tag.into())),
            None => (rest, None),
        };
        let Some((archive, _)) = lock(&self.waiting).remove(id) else {
            refuse!(NotFound, "there is no upload {id:?}; each serves one build, within ten minutes");
        };
        Ok(Some(Uploaded { file: archive.file.try_clone()?, tag }))
    }
}
