//! A fake guest's memory in real files: its contents as a line of JSON, and then the MiB that it has touched.

use super::guest::Files;
use brood_memory::{LiveMemory, PAGE, PageSet, Plan, SavedMemory, write_whole};
use brood_wire::worker::Refusal;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

const MIB: usize = 1 << 20;

pub struct Memory {
    size_mib: usize,
    touched_mib: usize,
    last: Option<SavedMemory>,
}

impl Memory {
    pub fn new(size_mib: usize, touched_mib: usize) -> Self {
        Self { size_mib, touched_mib, last: None }
    }

    pub fn load(&mut self, saved: io::Result<SavedMemory>) -> Result<Files, Refusal> {
        let saved = saved.map_err(|error| Refusal::BadSnapshot(error.to_string()))?;
        if saved.page_count() * PAGE != self.size_mib * MIB {
            return Err(Refusal::BadSnapshot("its memory file is truncated".into()));
        }
        let mut start = Vec::new();
        let read_start = |offset: u64, bytes: &[u8]| {
            if offset == start.len() as u64 {
                start.extend_from_slice(bytes);
            }
            io::Result::Ok(())
        };
        saved.flatten(read_start).unwrap();
        self.last = Some(saved);
        Ok(serde_json::Deserializer::from_slice(&start).into_iter().next().unwrap().unwrap())
    }

    pub fn save_whole(&self, contents: &Files, file: &File) {
        write_whole(&LiveMemory(vec![&self.bytes(contents)]), &self.pages_in_use(), file).unwrap();
    }

    /// Returns the inodes of the base and the diffs.
    pub fn save_changes(&mut self, contents: &Files, file: File, map: &File, pinned: &[u64]) -> Vec<u64> {
        let inode = |file: &File| file.metadata().unwrap().ino();
        let is_pinned = |file: &File| pinned.contains(&inode(file));
        let last = match self.last.take().filter(|last| is_pinned(last.base())) {
            Some(mut last) => {
                let bytes = self.bytes(contents);
                let live = LiveMemory(vec![&bytes]);
                let plan = Plan::new(&last, &live, &self.pages_in_use(), is_pinned).unwrap().unwrap();
                plan.write(&live, &file, map).unwrap();
                plan.apply(&mut last, file);
                last
            }
            None => {
                self.save_whole(contents, &file);
                SavedMemory::open_whole(file).unwrap()
            }
        };
        let last = self.last.insert(last);
        [last.base()].into_iter().chain(last.diffs()).map(inode).collect()
    }

    fn bytes(&self, contents: &Files) -> Vec<u8> {
        let mut bytes = vec![0; self.size_mib * MIB];
        serde_json::to_writer(&mut bytes[..MIB], contents).unwrap();
        bytes[MIB..][..self.touched_mib * MIB].fill(1);
        bytes
    }

    fn pages_in_use(&self) -> PageSet {
        std::iter::once(0..(1 + self.touched_mib) * MIB / PAGE).collect()
    }
}
