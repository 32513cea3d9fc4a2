//! Moving a paused sandbox between hosts: its saved files and its root disk, in that order, as [`format`] lays them out.

mod format;

use crate::daemon::Daemon;
use crate::defaults::Defaults;
use crate::error::{bad_request, blocking, coded, refuse};
use crate::keys::check_name;
use crate::label::{Purpose, Record};
use crate::ledger::Intent;
use crate::snapshots::FILES;
use crate::{network, saved};
use anyhow::{Context, Result};
use brood_proto::api::{ErrorCode, Sandbox, SandboxState};
use brood_proto::limits;
use bytes::Bytes;
use format::{Malformed, Reader, Writer};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{self, BufRead, BufWriter};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

/// Each has a thread.
const MAX_TRANSFERS: usize = 8;
static TRANSFERS: Semaphore = Semaphore::const_new(MAX_TRANSFERS);
const BUFFER: usize = 256 << 10;
const MAX_STATE: u64 = 128 << 20;
const MAX_ROOT: u64 = 1 << 40;
/// Of a silence in an import.
const PATIENCE: Duration = Duration::from_mins(10);

/// Later releases read it, so new fields need defaults.
#[derive(Serialize, Deserialize)]
struct Manifest {
    sandbox: Sandbox,
    timeout_ms: Option<u64>,
    is_public: bool,
    defaults: Defaults,
    /// The addresses that it has resolved, as [`saved`] keeps them.
    names: Option<String>,
}

impl Manifest {
    /// It comes from outside, so it must pass what a create does.
    fn parse(line: &[u8]) -> Result<Self> {
        let manifest: Self =
            serde_json::from_slice(line).map_err(|error| bad_request(format!("its manifest: {error}")))?;
        let it = &manifest.sandbox;
        (limits::vcpus(it.vcpus).and(limits::memory(it.memory_mib)).and(limits::disk(it.disk_mib)))
            .and(limits::metadata(&it.metadata))
            .and(limits::sandbox(&it.limits))
            .and(manifest.timeout_ms.map_or(Ok(()), limits::timeout))
            .and(it.owner.as_ref().map_or(Ok(()), |owner| limits::name("key", owner)))
            .map_err(bad_request)?;
        if !it.volumes.is_empty() {
            refuse!(BadRequest, "its sandbox has volumes");
        }
        check_name("template", &it.template)?;
        network::check(&it.network, &manifest.defaults.origin.network, true)?;
        manifest.defaults.check().map(|()| manifest)
    }
}

fn take_turn() -> Result<SemaphorePermit<'static>> {
    let busy = |_| coded(ErrorCode::AtCapacity, format!("{MAX_TRANSFERS} exports and imports are under way"));
    TRANSFERS.try_acquire().map_err(busy)
}

impl Daemon {
    /// The sandbox stays, and may be resumed or removed meanwhile.
    pub async fn export(&self, id: &str) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let (place, _turn) = (take_turn()?, self.sandboxes.turn(id).await);
        let record = self.sandboxes.record(id)?;
        let Some(folder) = self.saved_files(&record) else {
            self.sandboxes.line(id)?;
            refuse!(Conflict, "the sandbox {id} runs; `brood pause {id}` comes first");
        };
        if let Some(mount) = record.sandbox.volumes.first() {
            refuse!(Conflict, "cannot export {id}: its volume {} stays on this host", mount.volume);
        }
        let (defaults, names) = (saved::read_defaults(&folder.path).await?, saved::read_names(&folder.path));
        let mut files = Vec::from(crate::snapshots::open_folder(&folder.path)?);
        files.push(self.launcher.store.image(&record.image_id).open_image()?);
        let Record { sandbox, timeout_ms, is_public, .. } = record;
        let manifest = serde_json::to_string(&Manifest { sandbox, timeout_ms, is_public, defaults, names })?;

        let (near, far) = tokio::io::duplex(BUFFER);
        let out = BufWriter::with_capacity(BUFFER, SyncIoBridge::new(far));
        let writing = tokio::spawn(blocking(move || {
            let (mut writer, _place) = (Writer::new(out, &manifest)?, place);
            files.iter().try_for_each(|file| writer.file(file))
        }));
        // A failure breaks the answer off, so that no client takes a part for the whole.
        let failure =
            stream::once(writing).filter_map(async |it| it.map_err(Into::into).flatten().err().map(Err));
        Ok(ReaderStream::with_capacity(near, BUFFER).err_into().chain(failure))
    }

    /// Makes a paused sandbox with a new id.
    pub async fn import(
        self: Arc<Self>,
        body: impl Stream<Item = Result<Bytes>> + Unpin + Send + 'static,
    ) -> Result<Sandbox> {
        let (place, launcher) = (take_turn()?, &*self.launcher);
        launcher.capacity.check_open().and(launcher.capacity.check_disk())?;
        let chunks = stream::unfold(body, async |mut body| {
            let chunk = tokio::time::timeout(PATIENCE, body.next())
                .await
                .unwrap_or_else(|late| Some(Err(late.into())))?;
            Some((chunk.map_err(io::Error::other), body))
        });
        let source = SyncIoBridge::new(StreamReader::new(Box::pin(chunks)));
        let (folder, root, daemon) = (launcher.store.staging()?, launcher.store.staging()?, self.clone());
        let received = blocking(move || {
            let (_place, received) =
                (place, daemon.receive(source, folder.path(), &root.path().join("root"))?);
            Ok((received, folder, root))
        });
        let blame = |error: anyhow::Error| match error.is::<Malformed>() {
            true => coded(ErrorCode::BadRequest, error),
            false => error,
        };
        let ((manifest, image_id), folder, root) =
            received.await.map_err(blame).context("cannot import it")?;

        let Manifest { mut sandbox, timeout_ms, is_public, defaults, names } = manifest;
        let storage = u64::from(sandbox.memory_mib + sandbox.disk_mib);
        let _reserved = self.reserve(Intent::storage(sandbox.owner.clone(), storage))?;
        let (image, id) = (launcher.store.image(&image_id), launcher.workers.new_id());
        if image.open_image().is_err() {
            image.publish(root.path().join("root"), root).await?;
        }
        saved::write_defaults(folder.path(), &defaults).await?;
        names.iter().try_for_each(|names| saved::write_names(folder.path(), names))?;
        let (name, _files) = saved::publish(launcher, folder, &id).await?;

        let (it, now) = (&mut sandbox, crate::timestamp(Duration::ZERO));
        (it.id, it.state, it.created_at, it.paused_at) = (id, SandboxState::Paused, now.clone(), Some(now));
        (it.worker_pid, it.address, it.expires_at, it.warning, it.parent) = (None, None, None, None, None);
        (it.ended_at, it.end_cause, it.end_reason, it.console_tail) = (None, None, None, None);
        (it.private_network, it.ports, it.drained) = (None, Vec::new(), false);
        let (purpose, key, saved) = (Purpose::Kept, None, Some(name));
        let record =
            Record { sandbox: sandbox.clone(), purpose, key, image_id, timeout_ms, saved, is_public };
        if let Err(error) = self.db.commit_sandbox(&record, Vec::new()).await {
            self.db.delete_sandbox(sandbox.id);
            return Err(error);
        }
        self.sandboxes.adopt(record, Err(None));
        launcher.events.changed(&sandbox, "imported");
        Ok(sandbox)
    }

    /// Returns the root disk's id too. That follows from its bytes, so it can never pass for a template's.
    fn receive(&self, source: impl BufRead, folder: &Path, root: &Path) -> Result<(Manifest, String)> {
        let (mut reader, line) = Reader::new(source)?;
        let (manifest, capacity) = (Manifest::parse(&line)?, &self.launcher.capacity);
        let [memory, disk] =
            [manifest.sandbox.memory_mib, manifest.sandbox.disk_mib].map(|it| u64::from(it) << 20);
        for (name, limit) in FILES.into_iter().zip([MAX_STATE, memory, disk]) {
            reader.file(&File::create_new(folder.join(name))?, limit, |_, _| capacity.check_disk())?;
        }
        let (file, mut hash) = (File::create_new(root)?, Sha256::new_with_prefix("imported root"));
        reader.file(&file, MAX_ROOT, |at, piece| {
            hash.update([at, piece.len() as u64].map(u64::to_le_bytes).as_flattened());
            hash.update(piece);
            capacity.check_disk()
        })?;
        reader.finish()?;
        brood_image::check_disk(&File::open(root)?)
            .map_err(|why| bad_request(format!("its root disk: {why}")))?;
        hash.update(file.metadata()?.len().to_le_bytes());
        Ok((manifest, hex::encode(hash.finalize())))
    }
}
