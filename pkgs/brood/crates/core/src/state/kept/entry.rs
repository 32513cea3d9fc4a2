//! One folder in `kept/`: all that it takes to bring back one paused sandbox or one template, with no database.
//!
//! | file | |
//! |---|---|
//! | `sandbox.json` or `template.json` | its record |
//! | `root` | a hard link to its root disk |
//! | the others | hard links to its saved files, if it has any |

use crate::error::{Context, Result};
use crate::refuse;
use crate::state::db::TemplateRow;
use crate::state::names::{family_of, owner_of, tag_of};
use crate::state::record::Record;
use crate::state::saved::{CHECKPOINT_RECORD, ROOT_LINK};
use crate::state::spec::Spec;
use crate::state::store::{ArtifactKind, Store, ensure_folder, is_same_file, link_or_clone, names_in};
use brood_api::lenient::{self, Unknown};
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

const SANDBOX: &str = "sandbox.json";
const TEMPLATE: &str = "template.json";

/// What an entry is of: a paused sandbox or a template.
#[derive(Clone)]
pub enum KeptItem {
    /// The record says that the sandbox is paused.
    Sandbox(Box<Record>),
    Template(Box<TemplateRow>),
}

pub fn sandbox_subject(id: &str) -> String {
    format!("sandbox {id}")
}

pub fn template_subject(name: &str) -> String {
    format!("template {name}")
}

impl KeptItem {
    pub fn read(folder: &Path) -> Result<Self> {
        if let Ok(json) = fs::read(folder.join(TEMPLATE)) {
            let row: TemplateRow = lenient::from_slice(&json)?;
            let spec = serde_json::from_slice::<serde_json::Value>(&json)?["spec"].to_string();
            let (spec, unknown) = Unknown::split(spec.as_bytes())?;
            return Ok(Self::Template(TemplateRow { spec: Spec { unknown, ..spec }, ..row }.into()));
        }
        let json = fs::read(folder.join(SANDBOX)).context("it has no record")?;
        Ok(Self::Sandbox(Record::decode(&json)?.into()))
    }

    /// Names the item as a user knows it. That stays the same from one pause or build to the next.
    pub fn subject(&self) -> String {
        match self {
            Self::Sandbox(record) => sandbox_subject(&record.sandbox.id),
            Self::Template(row) => template_subject(&row.name),
        }
    }

    /// Returns the name of its entry, which changes whenever the files do.
    pub fn entry_name(&self) -> String {
        match self {
            Self::Sandbox(record) => record.saved.clone().unwrap_or_default(),
            Self::Template(row) => match &row.spec.saved {
                // Several tags may have the same saved files.
                Some(saved) if tag_of(&row.name).is_none() => saved.clone(),
                _ => format!("template-{}", &row.spec.hash(&row.name)[..24]),
            },
        }
    }

    /// Returns a text that is the same for the tags of one build, whose entries link to the same files.
    pub fn files_id(&self) -> String {
        match self {
            Self::Sandbox(_) => self.entry_name(),
            Self::Template(row) => row.spec.hash(&family_of(&row.name)),
        }
    }

    /// Returns the name of its folder in `saved/`.
    pub fn saved(&self) -> Option<&str> {
        match self {
            Self::Sandbox(record) => record.saved.as_deref(),
            Self::Template(row) => row.spec.saved.as_deref(),
        }
    }

    pub fn image_id(&self) -> &str {
        match self {
            Self::Sandbox(record) => &record.image_id,
            Self::Template(row) => &row.spec.image_id,
        }
    }

    /// Makes its record name another root disk, which has the same files.
    pub fn move_to_root(&mut self, image_id: String) {
        match self {
            Self::Sandbox(record) => record.image_id = image_id,
            Self::Template(row) if row.spec.image_id != image_id => {
                row.spec = row.spec.clone().on_root(image_id)
            }
            Self::Template(_) => {}
        }
    }

    pub fn owner(&self) -> Option<&str> {
        match self {
            Self::Sandbox(record) => record.sandbox.owner.as_deref(),
            Self::Template(row) => owner_of(&row.name),
        }
    }

    pub fn paused_at(&self) -> Option<&str> {
        match self {
            Self::Sandbox(record) => record.sandbox.paused_at.as_deref(),
            Self::Template(_) => None,
        }
    }

    /// Makes its entry, or brings that up to date.
    pub fn write(&self, entry: &Path, store: &Arc<Store>) -> Result<()> {
        let root = &store.image(self.image_id()).path;
        if !entry.exists() {
            return make_folder(entry, store, |draft| {
                if let Some(saved) = self.saved() {
                    link_saved_files(&store.folder(ArtifactKind::Saved).join(saved), draft)?;
                }
                link_or_clone(root, &draft.join(ROOT_LINK))?;
                self.write_record(draft, store).map(drop)
            });
        }
        // A built template's root can be made again. Saved memory fits only the very file that it ran on.
        let link = entry.join(ROOT_LINK);
        let is_outdated = self.saved().is_none() && !is_same_file(root, &link);
        if root.exists() && (is_outdated || !link.exists()) {
            let staging = store.staging()?;
            link_or_clone(root, &staging.path().join(ROOT_LINK))?;
            fs::rename(staging.path().join(ROOT_LINK), link)?;
        }
        if self.write_record(entry, store)? {
            File::open(entry)?.sync_all()?;
        }
        Ok(())
    }

    /// Says whether the record has changed. The caller then syncs the folder.
    fn write_record(&self, entry: &Path, store: &Store) -> Result<bool> {
        let (path, json) = match self {
            Self::Sandbox(record) => (entry.join(SANDBOX), record.encode()),
            Self::Template(row) => {
                let mut json = serde_json::to_value(row)?;
                json["spec"] = serde_json::from_str(&row.spec.unknown.join(&row.spec)?)?;
                (entry.join(TEMPLATE), json.to_string())
            }
        };
        if fs::read_to_string(&path).is_ok_and(|stored| stored == json) {
            return Ok(false);
        }
        let mut draft = tempfile::NamedTempFile::new_in(store.scratch())?;
        draft.write_all(json.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        Ok(true)
    }

    /// Gives the store the files of this entry that it lacks. The caller holds their artifacts.
    pub fn put_back(&self, entry: &Path, store: &Arc<Store>) -> Result<()> {
        put_root_back(&entry.join(ROOT_LINK), self.image_id(), store)?;
        match self.saved().map(|name| store.folder(ArtifactKind::Saved).join(name)) {
            Some(folder) if !folder.exists() => make_folder_of_links(entry, &folder, store),
            _ => Ok(()),
        }
    }
}

pub fn put_root_back(link: &Path, image_id: &str, store: &Arc<Store>) -> Result<()> {
    let root = &store.image(image_id).path;
    if !root.exists() && link.exists() {
        let staging = store.staging()?;
        link_or_clone(link, &staging.path().join(ROOT_LINK))?;
        fs::rename(staging.path().join(ROOT_LINK), root)?;
        File::open(store.folder(ArtifactKind::Image))?.sync_all()?;
    }
    Ok(())
}

/// Makes a folder that appears whole or not at all.
pub fn make_folder(path: &Path, store: &Store, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let parent = path.parent().context("a folder lies in another")?;
    let draft = store.staging()?;
    fill(draft.path())?;
    File::open(draft.path())?.sync_all()?;
    ensure_folder(parent)?;
    fs::rename(draft.path(), path)?;
    Ok(File::open(parent)?.sync_all()?)
}

/// Makes a folder with further names for the saved files in `from`, which must be synced already.
pub fn make_folder_of_links(from: &Path, path: &Path, store: &Store) -> Result<()> {
    make_folder(path, store, |draft| link_saved_files(from, draft))
}

pub fn link_saved_files(from: &Path, to: &Path) -> Result<()> {
    if !from.is_dir() {
        refuse!(Internal, "{} is missing", from.display());
    }
    let mut names = names_in(from)?;
    names.retain(|name| ![SANDBOX, TEMPLATE, ROOT_LINK, CHECKPOINT_RECORD].contains(&name.as_str()));
    names.iter().try_for_each(|name| link_or_clone(&from.join(name), &to.join(name)))
}

/// Measures the room that an entry's files take, with or without the root disk.
pub fn bytes_of(entry: &Path, with_root: bool) -> u64 {
    let names = names_in(entry).unwrap_or_default().into_iter();
    let files =
        names.filter(|name| with_root || name != ROOT_LINK).flat_map(|name| entry.join(name).metadata());
    files.map(|about| about.blocks() * 512).sum()
}
