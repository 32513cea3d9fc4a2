//! A file on its way into the cache. Dropping it leaves nothing behind.

use crate::blocking::blocking;
use sha2::{Digest, Sha256};
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

const BATCH: usize = 1 << 20;

pub struct Scratch {
    folder: PathBuf,
    file: Option<NamedTempFile>,
    hasher: Sha256,
    pending: Vec<u8>,
    pub len: u64,
}

impl Scratch {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), file: None, hasher: Sha256::new(), pending: Vec::new(), len: 0 }
    }

    pub fn clear(&mut self) {
        *self = Self::new(&self.folder);
    }

    pub async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.pending.extend_from_slice(bytes);
        self.len += bytes.len() as u64;
        if self.pending.len() >= BATCH { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> io::Result<()> {
        let mut this = std::mem::replace(self, Self::new(&self.folder));
        *self = blocking(move || {
            this.file = Some(this.drain()?);
            Ok(this)
        })
        .await?;
        Ok(())
    }

    fn drain(&mut self) -> io::Result<NamedTempFile> {
        let mut file = match self.file.take() {
            Some(file) => file,
            None => make_folder(&self.folder).and_then(|()| NamedTempFile::new_in(&self.folder))?,
        };
        file.as_file_mut().write_all(&self.pending)?;
        self.hasher.update(&self.pending);
        self.pending.clear();
        Ok(file)
    }

    pub async fn digest(&mut self) -> io::Result<String> {
        self.flush().await?;
        Ok(format!("sha256:{}", hex::encode(self.hasher.clone().finalize())))
    }

    /// All that was written. Only for what is small.
    pub async fn read(&mut self) -> io::Result<Vec<u8>> {
        self.flush().await?;
        let path = self.file.as_ref().map(|file| file.path().to_owned()).unwrap_or_default();
        blocking(move || fs::read(path)).await
    }

    pub async fn keep(mut self, path: PathBuf) -> io::Result<()> {
        blocking(move || {
            let file = self.drain()?;
            file.as_file().sync_all()?;
            path.parent().map_or(Ok(()), make_folder)?;
            file.persist(path)?;
            Ok(())
        })
        .await
    }
}

fn make_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}
