//! A backup of a host that serves: its keys, templates, paused sandboxes and volumes.
//!
//! First each thing is linked or cloned into a folder of the backup's own, which is quick and holds up only that thing.
//! Then that folder is sent, however long the client takes.

use super::archive::{self, ENTRIES, Manifest, ROOTS, VOLUMES};
use super::streams::Place;
use crate::daemon::Daemon;
use crate::error::{blocking, code_of, refuse};
use crate::kept::{Thing, sandbox_subject, template_subject};
use crate::saved::Hold;
use crate::snapshots::ROOT_LINK;
use crate::store::{link_or_clone, names_in};
use crate::volumes;
use anyhow::{Context, Result};
use brood_api::{ErrorCode, Sandbox, SandboxState};
use brood_wire::files::clone_into;
use bytes::Bytes;
use futures_util::Stream;
use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

impl Daemon {
    pub async fn back_up(self: Arc<Self>) -> Result<impl Stream<Item = Result<Bytes>> + use<>> {
        let place = Place::take()?;
        let staging = self.launcher.store.staging()?;
        let tree = staging.path();
        [ENTRIES, ROOTS, VOLUMES].iter().try_for_each(|folder| fs::create_dir(tree.join(folder)))?;
        let keys_before = self.keys.with_hashes();
        for sandbox in self.sandboxes.list(|it| it.state.is_alive()) {
            let gathered = self.gather_sandbox(&sandbox.id, tree).await;
            gathered.with_context(|| format!("cannot back up the sandbox {}", sandbox.id))?;
        }
        for entry in self.templates.all() {
            let name = &entry.template.name;
            let _still = self.templates.hold_still(name).await?;
            let gathered = self.gather_entry(&template_subject(name), tree).await;
            gathered.with_context(|| format!("cannot back up the template {name}"))?;
        }
        for volume in self.volumes.list()? {
            unless_removed(self.gather_volume(&volume.name, None, tree).await)?;
        }
        let manifest = Manifest { keys: self.keys.with_hashes() };
        // Its name may have changed hands, and the backup would then give one key's things to another.
        let hashes: HashMap<_, _> = manifest.keys.iter().map(|(hash, key)| (&key.name, hash)).collect();
        if let Some((_, key)) =
            keys_before.iter().find(|(hash, key)| hashes.get(&key.name).is_some_and(|it| *it != hash))
        {
            refuse!(Conflict, "the key {} was replaced meanwhile; try again", key.name);
        }
        Ok(place.send(move |out| archive::write(out, &manifest, staging.path())))
    }

    /// In its turn it is neither paused nor resumed, so its memory fits its volumes. Its owner must not be able to hold
    /// the backup up by keeping that turn, so without it, the stamps decide whether they fit. A volume that it
    /// writes can then be copied only by a reflink, and the backup fails where there is none.
    async fn gather_sandbox(&self, id: &str, tree: &Path) -> Result<()> {
        let patience = self.launcher.settings.now().config.ready_timeout;
        let turn = tokio::time::timeout(patience, self.sandboxes.turn(id)).await;
        let Ok(sandbox) = self.sandboxes.get(id) else { return Ok(()) };
        // Whoever has the turn may be saving the guest, which would run on too early at the end of a hold of ours.
        let may_hold = turn.is_ok() && sandbox.state == SandboxState::Running;
        for mount in &sandbox.volumes {
            let writer = Some(&sandbox).filter(|_| may_hold && !mount.read_only);
            unless_removed(self.gather_volume(&mount.volume, writer, tree).await)?;
        }
        self.sandboxes.keep(id).await?;
        let subject = sandbox_subject(id);
        let _entry_stays = self.sandboxes.turn(&subject).await;
        self.gather_entry(&subject, tree).await
    }

    async fn gather_entry(&self, subject: &str, tree: &Path) -> Result<()> {
        let Some(current) = self.launcher.keeper.current(subject) else { return Ok(()) };
        let entry = self.launcher.keeper.path(&current.name);
        let copy = tree.join(ENTRIES).join(&current.name);
        let roots = tree.join(ROOTS);
        blocking(move || {
            fs::create_dir(&copy)?;
            for name in names_in(&entry)?.iter().filter(|name| *name != ROOT_LINK) {
                link_or_clone(&entry.join(name), &copy.join(name))?;
            }
            let root = roots.join(Thing::read(&entry)?.image_id());
            if root.exists() { Ok(()) } else { link_or_clone(&entry.join(ROOT_LINK), &root) }
        })
        .await
    }

    /// The copy has all that was synced, as after a power cut.
    async fn gather_volume(&self, name: &str, writer: Option<&Sandbox>, tree: &Path) -> Result<()> {
        let path = tree.join(VOLUMES).join(name);
        if path.exists() {
            return Ok(());
        }
        let used_mib = self.volumes.get(name)?.used_bytes >> 20;
        let volume = File::open(self.volumes.path(name)?)?;
        let draft = tempfile::NamedTempFile::new_in(tree)?;
        // No write comes in the middle of a reflink.
        let (is_cloned, volume, draft) =
            blocking(move || Ok((rustix::fs::ioctl_ficlone(&draft, &volume).is_ok(), volume, draft))).await?;
        let draft = if is_cloned {
            draft
        } else {
            self.launcher.capacity.check_disk_for(used_mib)?;
            let copy = blocking(move || Ok(clone_into(&volume, draft.as_file()).map(|()| draft)?));
            self.while_volume_is_still(name, writer, copy).await?
        };
        draft.persist(path).with_context(|| format!("cannot back up the volume {name}")).map(drop)
    }

    async fn while_volume_is_still<T>(
        &self,
        name: &str,
        writer: Option<&Sandbox>,
        copy: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let Some(line) = writer.and_then(|it| self.sandboxes.line(&it.id).ok()) else {
            let _lock = self.volumes.lock(name, true, &self.launcher).await?;
            return copy.await;
        };
        let _hold = Hold::new(&line);
        volumes::write_out(&line, &self.launcher).await?;
        let copied = copy.await?;
        // Its lock on the volume went with it, so another may have written.
        if line.ending().is_some() {
            refuse!(Conflict, "the writer of the volume {name} ended while that was copied; try again");
        }
        Ok(copied)
    }
}

fn unless_removed(gathered: Result<()>) -> Result<()> {
    match gathered {
        Err(error) if code_of(&error) == ErrorCode::NotFound => Ok(()),
        gathered => gathered,
    }
}
