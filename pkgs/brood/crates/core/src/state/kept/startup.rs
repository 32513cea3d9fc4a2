//! Matching the entries with the database's rows, before the store deletes anything.

use super::entry::{KeptItem, link_saved_files, make_folder, put_root_back, sandbox_subject};
use super::keeper::Keeper;
use crate::error::Result;
use crate::state::checkpoints;
use crate::state::db::TemplateRow;
use crate::state::record::Record;
use crate::state::saved::ROOT_LINK;
use crate::state::store::{ArtifactKind, is_same_file, link_or_clone, names_in};
use crate::support::lock;
use brood_api::{EndCause, SandboxState};
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// Starts the name of an entry that is only a root disk.
const BARE_ROOT: &str = "root-";

impl Keeper {
    /// Gives each sandbox and template its entry, and the store the files that it lacks. `unreadable` has the subjects
    /// whose rows cannot be read.
    pub async fn match_rows(
        &self,
        sandboxes: &[Record],
        templates: &[TemplateRow],
        unreadable: &BTreeSet<String>,
    ) -> Result<()> {
        let known = self.db.known_files().await?;
        let mut entries = BTreeMap::new();
        for name in names_in(&self.path(""))? {
            entries.insert(name.clone(), KeptItem::read(&self.path(&name)).ok());
        }
        let last_pauses = last_pauses(&entries);

        let mut items: Vec<_> = templates.iter().map(|row| KeptItem::Template(row.clone().into())).collect();
        for record in sandboxes {
            let last_pause = last_pauses.get(&sandbox_subject(&record.sandbox.id));
            match record.sandbox.state {
                SandboxState::Paused => items.push(KeptItem::Sandbox(record.clone().into())),
                SandboxState::Running => items.extend(last_pause.cloned()),
                // An earlier release saw it crash, and knew of no pause to go back to.
                _ if record.sandbox.end_cause.is_some_and(EndCause::is_crash) => {
                    items.extend(last_pause.filter(|pause| known.contains(&pause.entry_name())).cloned());
                }
                _ => {}
            }
        }
        let mut broken = BTreeSet::new();
        for item in &items {
            let has_entry = entries.remove(&item.entry_name()).is_some();
            if has_entry {
                self.claim(item);
            }
            let bare_root = format!("{BARE_ROOT}{}", item.image_id());
            match self.put_back(item, &bare_root, has_entry) {
                Ok(()) => {
                    if entries.remove(&bare_root).is_some() {
                        self.drop_entry(bare_root);
                    }
                }
                Err(error) => {
                    tracing::warn!("cannot put the files of the {} back: {error}", item.subject())
                }
            }
            let is_lost = |name| {
                !self.has_files(name) && checkpoints::files::by_saved_name(&self.store, name).is_none()
            };
            if !has_entry && item.saved().is_some_and(is_lost) {
                broken.insert(item.subject());
            }
        }

        // A running sandbox may go back to a checkpoint that has no entry yet, and then needs its root too.
        for record in sandboxes.iter().filter(|record| record.sandbox.state == SandboxState::Running) {
            let link = self.path(&format!("{BARE_ROOT}{}", record.image_id)).join(ROOT_LINK);
            if let Err(error) = put_root_back(&link, &record.image_id, &self.store) {
                tracing::warn!("cannot put the root disk of {} back: {error}", record.sandbox.id);
            }
        }

        let outlived_a_crash = self.db.files_that_outlived_a_crash().await?;
        for (name, item) in entries {
            match item {
                Some(item) if unreadable.contains(&item.subject()) => {}
                // Its row may have fallen out of an earlier release's history, with nobody asking for that.
                Some(KeptItem::Sandbox(_)) if outlived_a_crash.contains(&name) => {
                    lock(&self.unclaimed).insert(name);
                }
                Some(item) if known.contains(&name) && !broken.contains(&item.subject()) => {
                    self.drop_entry(name)
                }
                _ => _ = lock(&self.unclaimed).insert(name),
            }
        }
        lock(&self.dropped).extend(known.into_iter().filter(|name| !self.has_files(name)));
        Ok(())
    }

    fn put_back(&self, item: &KeptItem, bare_root: &str, has_entry: bool) -> Result<()> {
        put_root_back(&self.path(bare_root).join(ROOT_LINK), item.image_id(), &self.store)?;
        if has_entry {
            item.put_back(&self.path(&item.entry_name()), &self.store)?;
        }
        Ok(())
    }

    /// Gives an entry to files that no row needs and that have none, as when an earlier release stored them and the
    /// database is lost. `strays` has the names in `saved/` that the caller has found to be such. Every template and
    /// sandbox holds its artifacts by now.
    pub async fn rescue_strays(&self, mut strays: BTreeSet<String>, is_database_new: bool) -> Result<()> {
        let known = self.db.known_files().await?;
        strays.extend(self.store.unheld(ArtifactKind::Saved)?);
        strays.retain(|name| !known.contains(name) && !self.path(name).exists());
        let has_no_entries = !self.path("").exists();
        // There is no telling which roots they need, or which templates there were.
        if !strays.is_empty() || (is_database_new && has_no_entries) {
            self.rescue_roots()?;
        }
        for name in strays {
            let saved = self.store.folder(ArtifactKind::Saved).join(&name);
            make_folder(&self.path(&name), &self.store, |draft| {
                if saved.is_dir() {
                    link_saved_files(&saved, draft)
                } else {
                    link_or_clone(&saved, &draft.join(&name))
                }
            })?;
            lock(&self.unclaimed).insert(name);
        }
        Ok(())
    }

    /// Saved files with no record may need any root disk, even one whose template is later removed. So each root that
    /// has no entry of its own is held until those files are claimed or removed.
    pub fn hold_roots_in_doubt(&self) -> Result<()> {
        let mut files = names_in(&self.store.folder(ArtifactKind::Image))?;
        files.retain(|file| !self.path(&bare_root_of(file)).exists());
        let roots: Vec<_> = files.iter().map(|file| self.store.hold(ArtifactKind::Image, file)).collect();
        for name in lock(&self.unclaimed).iter() {
            if !name.starts_with(BARE_ROOT) && KeptItem::read(&self.path(name)).is_err() {
                lock(&self.roots_in_doubt).insert(name.clone(), roots.clone());
            }
        }
        Ok(())
    }

    fn rescue_roots(&self) -> Result<()> {
        let links = Vec::from_iter(lock(&self.unclaimed).iter().map(|name| self.path(name).join(ROOT_LINK)));
        for file in self.store.unheld(ArtifactKind::Image)? {
            let root = self.store.folder(ArtifactKind::Image).join(&file);
            let name = bare_root_of(&file);
            if !self.path(&name).exists() && !links.iter().any(|link| is_same_file(link, &root)) {
                make_folder(&self.path(&name), &self.store, |draft| {
                    link_or_clone(&root, &draft.join(ROOT_LINK))
                })?;
                lock(&self.unclaimed).insert(name);
            }
        }
        Ok(())
    }
}

/// Names the entry for this file in `images/`.
fn bare_root_of(file: &str) -> String {
    format!("{BARE_ROOT}{}", file.trim_end_matches(".erofs"))
}

/// Finds each sandbox's latest pause, by subject. A crash can leave a sandbox with two entries.
fn last_pauses(entries: &BTreeMap<String, Option<KeptItem>>) -> HashMap<String, KeptItem> {
    let mut pauses: Vec<_> = entries.values().flatten().filter(|item| item.paused_at().is_some()).collect();
    pauses.sort_by_key(|pause| pause.paused_at());
    pauses.into_iter().map(|pause| (pause.subject(), pause.clone())).collect()
}
