//! Giving a row to a paused sandbox or a template whose files come from a backup, or are unclaimed.

use super::format::have_same_bytes;
use crate::daemon::Daemon;
use crate::error::{blocking, refuse};
use crate::kept::Thing;
use crate::kept::entry::{is_same_file, put_root_back};
use crate::label::Record;
use crate::snapshots::ROOT_LINK;
use crate::store::{Artifact, Kind};
use crate::{images, stamps};
use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

impl Daemon {
    pub async fn recover_unclaimed(self: Arc<Self>, name: String) -> Result<()> {
        let keeper = &self.launcher.keeper;
        let _turn = self.sandboxes.turn(&format!("unclaimed {name}")).await;
        let entry = keeper.unclaimed_path(&name)?;
        let Ok(thing) = Thing::read(&entry) else {
            refuse!(
                Conflict,
                "{name} has no record; it comes back with the state.db that it was stored with"
            );
        };
        self.take_in(thing, entry.clone(), entry.join(ROOT_LINK)).await
    }

    pub async fn discard_unclaimed(self: Arc<Self>, name: String) -> Result<()> {
        let _turn = self.sandboxes.turn(&format!("unclaimed {name}")).await;
        self.launcher.keeper.discard(&name)
    }

    pub(super) async fn take_in(
        self: &Arc<Self>,
        mut thing: Thing,
        entry: PathBuf,
        root: PathBuf,
    ) -> Result<()> {
        let store = self.launcher.store.clone();
        let subject = thing.subject();
        let _saved = thing.saved().map(|name| store.hold(Kind::Saved, name));
        let (image_id, _image) = self.place_for_root(&thing, root.clone()).await?;
        match &mut thing {
            Thing::Sandbox(record) => record.image_id = image_id,
            Thing::Template(row) if row.spec.image_id != image_id => {
                row.spec = row.spec.clone().on_root(image_id)
            }
            Thing::Template(_) => {}
        }
        let placed = blocking(move || {
            put_root_back(&root, thing.image_id(), &store)?;
            thing.put_back(&entry, &store).map(|()| thing)
        });
        let taken = match placed.await? {
            Thing::Sandbox(record) => self.take_in_sandbox(*record).await,
            Thing::Template(row) => {
                let _disk = row.spec.empty_disk(&self.launcher.store);
                images::make_empty_disk(row.spec.disk_mib, &self.launcher.store).await?;
                self.templates.take_in(*row).await
            }
        };
        taken.with_context(|| format!("cannot bring back the {subject}"))
    }

    /// Saved memory fits only the very root that it ran on, and this host may have laid the same image out otherwise.
    async fn place_for_root(&self, thing: &Thing, root: PathBuf) -> Result<(String, Arc<Artifact>)> {
        let store = self.launcher.store.clone();
        let image_id = thing.image_id().to_owned();
        let has_memory = thing.saved().is_some();
        blocking(move || {
            let ours = store.image(&image_id);
            let fits = !has_memory
                || !ours.exists()
                || is_same_file(&ours.path, &root)
                || have_same_bytes(&File::open(&ours.path)?, &File::open(&root)?)?;
            if fits {
                return Ok((image_id, ours));
            }
            let mut hash = Sha256::new_with_prefix(format!("another layout of {image_id}"));
            std::io::copy(&mut File::open(root)?, &mut hash)?;
            let image_id = hex::encode(hash.finalize());
            Ok((image_id.clone(), store.image(&image_id)))
        })
        .await
    }

    async fn take_in_sandbox(self: &Arc<Self>, mut record: Record) -> Result<()> {
        let id = record.sandbox.id.clone();
        let _turn = self.sandboxes.turn(&id).await;
        match self.sandboxes.get(&id) {
            Ok(other) if other.state.is_alive() => {
                refuse!(Conflict, "there is a sandbox {id} already; remove it first")
            }
            Ok(_) => self.sandboxes.remove(&id).await?,
            Err(_) => {}
        }
        record.sandbox.drained = false;
        stamps::spoil_memory_if_stale(&record, &self.launcher.store)?;
        if let Err(error) = self.db.commit_sandbox(&record, Vec::new()).await {
            self.db.delete_sandbox(id);
            return Err(error);
        }
        let sandbox = record.sandbox.clone();
        self.sandboxes.adopt(record, Err(None));
        self.launcher.events.changed(&sandbox, "imported");
        self.publish_again(sandbox);
        self.sandboxes.keep(&id).await
    }
}
