//! Moving a paused sandbox between hosts: its saved files and its root disk, in that order, as [`super::format`] lays
//! them out.

use super::format::{Kind, Reader, Writer};
use super::streams::Place;
use crate::daemon::Daemon;
use crate::defaults::Defaults;
use crate::error::{bad_request, refuse};
use crate::keys::check_name;
use crate::label::{Purpose, Record, check_supported};
use crate::ledger::Intent;
use crate::snapshots::FILES;
use crate::{images, network, saved};
use anyhow::{Context, Result};
use brood_api::{Sandbox, SandboxState};
use brood_api::{lenient, limits};
use bytes::Bytes;
use futures_util::Stream;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::BufRead;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

const MAX_STATE: u64 = 128 << 20;
const MAX_ROOT: u64 = 1 << 40;

/// Later releases read it, so new fields need defaults.
#[derive(Serialize, Deserialize)]
struct Manifest {
    sandbox: Sandbox,
    timeout_ms: Option<u64>,
    is_public: bool,
    defaults: Defaults,
    /// The addresses that it has resolved, as [`saved`] keeps them.
    names: Option<String>,
    /// See [`check_supported`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    requires: Vec<String>,
}

impl Manifest {
    /// It comes from outside, so it must pass what a create does.
    fn parse(line: &[u8]) -> Result<Self> {
        let manifest: Self =
            lenient::from_slice(line).map_err(|error| bad_request(format!("its manifest: {error}")))?;
        check_supported(&manifest.requires)?;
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

impl Daemon {
    /// The sandbox stays, and may be resumed or removed meanwhile.
    pub async fn export(&self, id: &str) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let place = Place::take()?;
        let (_turn, record) = self.turn_to_change(id).await?;
        check_supported(&record.requires)?;
        record.check_uninterrupted()?;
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
        let Record { sandbox, timeout_ms, is_public, requires, .. } = record;
        let manifest =
            serde_json::to_string(&Manifest { sandbox, timeout_ms, is_public, defaults, names, requires })?;
        Ok(place.send(move |out| {
            let mut writer = Writer::new(out, Kind::Export, &manifest)?;
            files.iter().try_for_each(|file| writer.file(file))
        }))
    }

    /// Makes a paused sandbox with a new id.
    pub async fn import(
        self: Arc<Self>,
        body: impl Stream<Item = Result<Bytes>> + Unpin + Send + 'static,
    ) -> Result<Sandbox> {
        let place = Place::take()?;
        let launcher = &*self.launcher;
        launcher.capacity.check_open().and(launcher.capacity.check_disk())?;
        let (folder, root, daemon) = (launcher.store.staging()?, launcher.store.staging()?, self.clone());
        let received = place.receive(body, move |source| {
            let received = daemon.receive(source, folder.path(), &root.path().join("root"))?;
            Ok((received, folder, root))
        });
        let ((manifest, digest), folder, root) = received.await.context("cannot import it")?;

        let Manifest { mut sandbox, timeout_ms, is_public, defaults, names, .. } = manifest;
        let image_id = images::root_id(sandbox.owner.as_deref(), &digest);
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
        it.interrupted = false;
        let record = Record::new(sandbox.clone(), Purpose::Kept, image_id);
        let record = Record { timeout_ms, saved: Some(name), is_public, ..record };
        if let Err(error) = self.db.commit_sandbox(&record, Vec::new()).await {
            self.db.delete_sandbox(sandbox.id);
            return Err(error);
        }
        self.sandboxes.adopt(record, Err(None));
        self.sandboxes.try_to_keep(&sandbox.id).await;
        let _keys_stay = self.keys.writing.lock().await;
        self.note_keys().await;
        launcher.events.changed(&sandbox, "imported");
        Ok(sandbox)
    }

    /// Returns the root disk's id too. That follows from its bytes, so it can never pass for a template's.
    fn receive(&self, source: impl BufRead, folder: &Path, root: &Path) -> Result<(Manifest, String)> {
        let (mut reader, line) = Reader::new(source, Kind::Export)?;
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

#[test]
fn the_first_releases_manifest_is_read_whole() {
    let (_, line) = Reader::new(&include_bytes!("../../released/export-head")[..], Kind::Export).unwrap();
    let manifest = Manifest::parse(&line).unwrap();
    crate::released::assert_has_all_of(&serde_json::to_string(&manifest).unwrap(), &line);
}
