//! Moving a paused sandbox between hosts: its saved files and its root disk, in that order, as [`super::format`] lays
//! them out. Its memory travels whole, so the other host needs neither its template nor our release.

use super::format::{Reader, StreamKind, Writer};
use super::take_in::admit_paused;
use crate::clock::timestamp;
use crate::error::{Context, Error, Result};
use crate::host::capacity::Capacity;
use crate::host::policy;
use crate::host::quotas::{Amounts, Intent};
use crate::refuse;
use crate::sandbox::handle::Handle;
use crate::sandbox::model::{Pause, Paused, PausedBy, Profile, Sandbox, Status};
use crate::sandbox::parts::Sandboxes;
use crate::sandbox::stored::{profile_of, to_record};
use crate::state::defaults::Defaults;
use crate::state::ingress::Ingress;
use crate::state::names::check_template_name;
use crate::state::record::{Purpose, Record, StoredSandbox, check_supported};
use crate::state::saved::{self, FILES, Machine};
use crate::support::blocking;
use crate::templates::images;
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

const MAX_STATE_BYTES: u64 = 128 << 20;
const MAX_ROOT_BYTES: u64 = 1 << 40;

/// Later releases read it, so new fields need defaults.
#[derive(Serialize, Deserialize)]
struct Manifest {
    sandbox: StoredSandbox,
    timeout_ms: Option<u64>,
    is_public: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ingress: Option<Ingress>,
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
        let manifest: Self = lenient::from_slice(line).map_err(Error::bad_request).context("its manifest")?;
        check_supported(&manifest.requires)?;
        manifest.check_limits().map_err(Error::bad_request)?;
        if !manifest.sandbox.volumes.is_empty() {
            refuse!(BadRequest, "its sandbox has volumes");
        }
        check_template_name(&manifest.sandbox.template)?;
        policy::check(&manifest.sandbox.network, &manifest.defaults.origin.network, true)?;
        manifest.defaults.check()?;
        Ok(manifest)
    }

    fn check_limits(&self) -> Result<(), String> {
        let sandbox = &self.sandbox;
        limits::vcpus(sandbox.vcpus)?;
        limits::memory(sandbox.memory_mib)?;
        limits::disk(sandbox.disk_mib)?;
        limits::metadata(&sandbox.metadata)?;
        limits::sandbox(&sandbox.limits)?;
        self.timeout_ms.map_or(Ok(()), limits::timeout)?;
        self.ingress.as_ref().map_or(Ok(()), Ingress::check)?;
        sandbox.owner.as_ref().map_or(Ok(()), |owner| limits::name("key", owner))
    }

    /// It gets a new id, and leaves behind what tied it to the other host.
    fn profile(&self, id: String, image_id: String) -> Profile {
        let record = Record::new(self.sandbox.clone(), Purpose::Kept, image_id);
        Profile {
            id,
            created_at: timestamp(Duration::ZERO),
            parent: None,
            private_network: None,
            ports: Vec::new(),
            timeout_ms: self.timeout_ms,
            is_public: self.is_public,
            ingress: self.ingress.clone(),
            ..profile_of(&record)
        }
    }
}

/// The sandbox stays, and may be resumed or removed while its export is read.
pub async fn export(
    shared: &Sandboxes,
    sandbox: &Handle,
) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
    let id = sandbox.id();
    let place = shared.transfer_room.take_place()?;
    let turn = sandbox.take_turn().await?;
    let profile = &turn.sandbox.profile;
    check_supported(&profile.requires)?;
    let Some(folder) = turn.current_files()? else {
        turn.sandbox.check_alive()?;
        refuse!(Conflict, "the sandbox {id} runs; `brood pause {id}` comes first");
    };
    if let Some(mount) = profile.volumes.first() {
        refuse!(Conflict, "cannot export {id}: its volume {} stays on this host", mount.volume);
    }
    let manifest = serde_json::to_string(&Manifest {
        sandbox: to_record(&turn.sandbox).sandbox,
        timeout_ms: profile.timeout_ms,
        is_public: profile.is_public,
        ingress: profile.ingress.clone(),
        defaults: saved::read_defaults(&folder.path).await?,
        names: saved::read_names_json(&folder.path),
        requires: profile.requires.clone(),
    })?;
    let Machine { state, memory, disk } = saved::open_machine(&folder.path)?;
    let memory = blocking(move || memory.read()).await?;
    let root = shared.host.store.image(&profile.image_id).open_image()?;
    Ok(place.send(move |out| {
        let mut writer = Writer::new(out, StreamKind::Export, &manifest)?;
        writer.file(&state)?;
        writer.memory(&memory)?;
        writer.file(&disk)?;
        writer.file(&root)
    }))
}

/// Makes a paused sandbox with a new id. It must not be dropped half-way.
pub async fn import(
    shared: &Arc<Sandboxes>,
    body: impl Stream<Item = Result<Bytes>> + Unpin + Send + 'static,
) -> Result<Handle> {
    let host = &shared.host;
    let place = shared.transfer_room.take_place()?;
    host.capacity.check_open()?;
    host.capacity.check_disk()?;
    let folder = host.store.staging()?;
    let root_folder = host.store.staging()?;
    let staged_root = root_folder.path().join("root");
    let received = {
        let staged_root = staged_root.clone();
        let capacity = host.capacity.clone();
        // The thread owns the folders while it writes into them.
        place.receive(body, move |source| {
            let (manifest, digest) = receive(source, folder.path(), &staged_root, &capacity)?;
            Ok((manifest, digest, folder, root_folder))
        })
    };
    let (manifest, digest, folder, root_folder) = received.await.context("cannot import it")?;

    let image_id = images::root_id(manifest.sandbox.owner.as_deref(), &digest);
    let profile = manifest.profile(shared.launcher.workers.new_id(), image_id);
    let intent = Intent::new(profile.owner.as_deref(), Amounts::storage(profile.storage_mib()));
    let _reserved = shared.ledger.reserve(intent)?;
    let root = host.store.image(&profile.image_id);
    if root.open_image().is_err() {
        root.publish(staged_root, root_folder).await?;
    }
    saved::write_defaults(folder.path(), &manifest.defaults).await?;
    if let Some(names) = &manifest.names {
        saved::write_names_json(folder.path(), names)?;
    }
    let (files, _files) = host.keeper.publish(folder, &profile.id).await?;

    let pause = Pause { files, paused_at: profile.created_at.clone(), is_disk_only: false };
    let status = Status::Paused(Paused { pause, by: PausedBy::Owner, warning: None });
    let sandbox = admit_paused(shared, to_record(&Sandbox { profile: Arc::new(profile), status })).await?;
    // Its row is enough for now. The next resume, backup or daemon tries again.
    if let Err(error) = sandbox.refresh_entry().await {
        tracing::warn!(id = sandbox.id(), "{error}");
    }
    Ok(sandbox)
}

/// Also returns the root disk's id. That follows from its bytes, so it can never pass for a template's.
fn receive(
    source: impl BufRead,
    folder: &Path,
    root: &Path,
    capacity: &Capacity,
) -> Result<(Manifest, String)> {
    let (mut reader, line) = Reader::new(source, StreamKind::Export)?;
    let manifest = Manifest::parse(&line)?;
    let memory_bytes = u64::from(manifest.sandbox.memory_mib) << 20;
    let disk_bytes = u64::from(manifest.sandbox.disk_mib) << 20;
    for (name, limit) in FILES.into_iter().zip([MAX_STATE_BYTES, memory_bytes, disk_bytes]) {
        reader.file(&File::create_new(folder.join(name))?, limit, |_, _| capacity.check_disk())?;
    }
    let file = File::create_new(root)?;
    let mut hash = Sha256::new_with_prefix("imported root");
    reader.file(&file, MAX_ROOT_BYTES, |at, piece| {
        hash.update([at, piece.len() as u64].map(u64::to_le_bytes).as_flattened());
        hash.update(piece);
        capacity.check_disk()
    })?;
    reader.finish()?;
    brood_image::check_disk(&File::open(root)?).map_err(Error::bad_request).context("its root disk")?;
    hash.update(file.metadata()?.len().to_le_bytes());
    Ok((manifest, hex::encode(hash.finalize())))
}

#[test]
fn the_first_releases_manifest_is_read_whole() {
    let (_, line) =
        Reader::new(&include_bytes!("../../../released/export-head")[..], StreamKind::Export).unwrap();
    let manifest = Manifest::parse(&line).unwrap();
    crate::state::released::assert_has_all_of(&serde_json::to_string(&manifest).unwrap(), &line);
}
