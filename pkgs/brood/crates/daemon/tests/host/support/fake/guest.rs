//! A fake guest's data. Its files live in three kinds of place, as a real guest's do.
//!
//! | path | place | it outlasts |
//! |---|---|---|
//! | `/dev/shm/…` | its memory | a pause, but not a boot |
//! | below a volume's path | its memory, and after a `sync` or a seal the volume | the sandbox, once it is written out |
//! | any other | its writable disk, over its root disk | a pause and a boot |

use brood_wire::agent::Volume;
use brood_wire::worker::Refusal;
use serde::{Serialize, de::DeserializeOwned};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;

/// Data lies past the place of ext4's superblock, as a length and that much JSON.
const DATA_AT: u64 = 4096;
/// The daemon reads this flag of the superblock, which says that the last writer did not finish.
const FLAG_AT: u64 = 1024 + 0x60;
const NEEDS_RECOVERY: u8 = 4;

/// Each file's content, by its path.
pub type Files = BTreeMap<String, String>;

pub struct Guest {
    pub hostname: String,
    pub memory: Files,
    pub disk: File,
    pub console: String,
    pub has_panicked: bool,
    on_root: BTreeMap<String, StoredFile>,
    on_disk: Files,
    mounts: Vec<Mount>,
    is_sealed: bool,
}

#[derive(Clone)]
pub struct StoredFile {
    pub content: String,
    pub mtime: u64,
}

struct Mount {
    volume: Volume,
    /// It carries the daemon's lock on the volume, which thus lasts until the worker is gone.
    file: File,
    cached: Files,
}

impl Guest {
    pub fn new(hostname: String, memory: Files, root: &File, disk: File) -> Result<Self, Refusal> {
        Ok(Self {
            hostname,
            memory,
            on_root: read_root(root),
            on_disk: load(&disk, "disk")?,
            disk,
            console: String::new(),
            has_panicked: false,
            mounts: Vec::new(),
            is_sealed: false,
        })
    }

    pub fn mount(&mut self, volumes: Vec<Volume>, files: Vec<File>) {
        self.attach_sealed(volumes, files);
        self.thaw();
    }

    /// A guest that was saved has its volumes mounted already, and does not touch them until it thaws.
    pub fn attach_sealed(&mut self, volumes: Vec<Volume>, files: Vec<File>) {
        for (volume, file) in volumes.into_iter().zip(files) {
            let cached = load(&file, "volume").unwrap();
            self.mounts.push(Mount { volume, file, cached });
            self.is_sealed = true;
        }
    }

    pub fn read(&self, path: &str) -> Option<&String> {
        let mounted =
            self.mounts.iter().find_map(|mount| Some((mount, path.strip_prefix(&mount.volume.path)?)));
        match mounted {
            Some((mount, inner_path)) => mount.cached.get(inner_path),
            None => self
                .memory
                .get(path)
                .or(self.on_disk.get(path))
                .or(self.on_root.get(path).map(|file| &file.content)),
        }
    }

    /// Returns the files of its root disk and its writable disk, by their paths.
    pub fn stored_files(&self) -> BTreeMap<String, StoredFile> {
        let mut files = self.on_root.clone();
        for (path, content) in &self.on_disk {
            files.insert(path.clone(), StoredFile { content: content.clone(), mtime: 0 });
        }
        files
    }

    /// Returns false if the write has to wait, because the guest is sealed.
    pub fn write(&mut self, path: &str, content: &str) -> bool {
        if self.is_sealed {
            return false;
        }
        if let Some(mount) = self.mounts.iter_mut().find(|mount| path.starts_with(&mount.volume.path)) {
            mount.cached.insert(path[mount.volume.path.len()..].into(), content.into());
        } else if path.starts_with("/dev/shm/") {
            self.memory.insert(path.into(), content.into());
        } else {
            self.on_disk.insert(path.into(), content.into());
            store(&self.disk, &self.on_disk);
        }
        true
    }

    /// A test sets this by writing a number of MiB to `/used`.
    pub fn disk_bytes(&self) -> u64 {
        self.on_disk.get("/used").map_or(0, |mib| mib.parse::<u64>().unwrap() << 20)
    }

    pub fn sync(&self) {
        self.writable_mounts().for_each(|mount| store(&mount.file, &mount.cached));
    }

    pub fn seal(&mut self) {
        if !self.is_sealed {
            self.sync();
            self.flag_volumes(0);
            self.is_sealed = true;
        }
    }

    pub fn thaw(&mut self) {
        if self.is_sealed {
            self.flag_volumes(NEEDS_RECOVERY);
            self.is_sealed = false;
        }
    }

    fn flag_volumes(&self, flag: u8) {
        self.writable_mounts().for_each(|mount| mount.file.write_all_at(&[flag], FLAG_AT).unwrap());
    }

    fn writable_mounts(&self) -> impl Iterator<Item = &Mount> {
        self.mounts.iter().filter(|mount| !mount.volume.read_only)
    }
}

/// Reads the tar archive that the stand-in for `mkfs.erofs` has put after the superblock.
fn read_root(mut root: &File) -> BTreeMap<String, StoredFile> {
    root.seek(SeekFrom::Start(DATA_AT)).unwrap();
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(root).entries().unwrap() {
        let entry = entry.unwrap();
        if entry.header().entry_type().is_file() {
            let path = format!("/{}", String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./"));
            let mtime = entry.header().mtime().unwrap();
            files.insert(path, StoredFile { content: std::io::read_to_string(entry).unwrap(), mtime });
        }
    }
    files
}

pub fn store(file: &File, value: &impl Serialize) {
    let json = serde_json::to_vec(value).unwrap();
    file.write_all_at(&[&json.len().to_le_bytes()[..], &json].concat(), DATA_AT).unwrap();
}

/// A file of zeros holds the default value.
pub fn load<T: DeserializeOwned + Default>(file: &File, name: &str) -> Result<T, Refusal> {
    let truncated = |_| Refusal::BadSnapshot(format!("its {name} file is truncated"));
    let mut length = [0; size_of::<usize>()];
    file.read_exact_at(&mut length, DATA_AT).map_err(truncated)?;
    let mut json = vec![0; usize::from_le_bytes(length)];
    file.read_exact_at(&mut json, DATA_AT + length.len() as u64).map_err(truncated)?;
    Ok(if json.is_empty() { T::default() } else { serde_json::from_slice(&json).unwrap() })
}
