//! Measuring the room that a checkpoint adds to the one before it.
//!
//! Checkpoints share the files of their memory through hard links, and the blocks of their disks through reflinks. The
//! size of a file shows neither.

use crate::state::saved::{BASE, DISK};
use crate::state::store::names_in;
use brood_wire::worker::SEALED;
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use std::collections::{HashSet, VecDeque};
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Never says less than the folder adds, but for the memory of a template's snapshot, which counts for that template.
pub fn bytes_added(folder: &Path, previous: Option<&Path>) -> u64 {
    let earlier_inodes: HashSet<_> =
        previous.into_iter().flat_map(files_in).map(|(_, about)| about.ino()).collect();
    let mut bytes = 0;
    for (name, about) in files_in(folder) {
        let is_snapshot = name == BASE && about.modified().is_ok_and(|time| time == SEALED);
        if !is_snapshot && !earlier_inodes.contains(&about.ino()) {
            bytes += about.blocks() * 512;
        }
    }
    let shared = previous.map_or(0, |previous| bytes_shared(&folder.join(DISK), &previous.join(DISK)));
    bytes.saturating_sub(shared)
}

fn files_in(folder: &Path) -> Vec<(String, Metadata)> {
    let with_metadata = |name: String| {
        let about = folder.join(&name).metadata().ok()?;
        Some((name, about))
    };
    names_in(folder).unwrap_or_default().into_iter().filter_map(with_metadata).collect()
}

/// Counts the bytes that two files have at the same offset in the same blocks. Where the file system does not say, it
/// finds none.
fn bytes_shared(a: &Path, b: &Path) -> u64 {
    match (File::open(a), File::open(b)) {
        (Ok(a), Ok(b)) => overlap(SharedExtents::of(a), SharedExtents::of(b)),
        _ => 0,
    }
}

/// Both lists are in the order of their offsets. They are walked and not gathered, since a guest decides their lengths.
fn overlap(mut ours: impl Iterator<Item = Extent>, mut theirs: impl Iterator<Item = Extent>) -> u64 {
    let mut bytes = 0;
    let mut next_of_ours = ours.next();
    let mut next_of_theirs = theirs.next();
    while let (Some(a), Some(b)) = (next_of_ours, next_of_theirs) {
        if a.physical.wrapping_sub(a.logical) == b.physical.wrapping_sub(b.logical) {
            bytes += a.end().min(b.end()).saturating_sub(a.logical.max(b.logical));
        }
        if a.end() < b.end() {
            next_of_ours = ours.next();
        } else {
            next_of_theirs = theirs.next();
        }
    }
    bytes
}

/// Linux's `struct fiemap_extent`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Extent {
    logical: u64,
    physical: u64,
    length: u64,
    _reserved: [u64; 2],
    flags: u32,
    _more_reserved: [u32; 3],
}

impl Extent {
    fn end(&self) -> u64 {
        self.logical + self.length
    }
}

/// Linux's `struct fiemap`, without the extents that follow it.
#[repr(C)]
#[derive(Default)]
struct Header {
    start: u64,
    length: u64,
    flags: u32,
    found: u32,
    room: u32,
    _reserved: u32,
}

#[repr(C)]
struct Query {
    header: Header,
    extents: [Extent; BATCH as usize],
}

const BATCH: u32 = 256;
const FS_IOC_FIEMAP: Opcode = opcode::read_write::<Header>(b'f', 11);
const FIEMAP_EXTENT_SHARED: u32 = 0x2000;

/// The extents that a file shares with any other.
struct SharedExtents {
    file: File,
    batch: VecDeque<Extent>,
    /// Where the next batch begins. `None` after the last.
    next_offset: Option<u64>,
}

impl SharedExtents {
    fn of(file: File) -> Self {
        Self { file, batch: VecDeque::new(), next_offset: Some(0) }
    }

    fn read_batch(&mut self, start: u64) -> Option<()> {
        let header = Header { start, length: u64::MAX - start, room: BATCH, ..Header::default() };
        let mut query = Query { header, extents: [Extent::default(); _] };
        // SAFETY: this opcode takes a `struct fiemap`, and writes at most `room` extents after it, for which `Query`
        // has the space.
        unsafe { ioctl(&self.file, Updater::<FS_IOC_FIEMAP, Query>::new(&mut query)) }.ok()?;
        let found = query.extents.get(..query.header.found as usize)?;
        self.next_offset = found.last().filter(|_| query.header.found == BATCH).map(Extent::end);
        self.batch.extend(found.iter().filter(|extent| extent.flags & FIEMAP_EXTENT_SHARED != 0));
        Some(())
    }
}

impl Iterator for SharedExtents {
    type Item = Extent;

    fn next(&mut self) -> Option<Extent> {
        while self.batch.is_empty() {
            let start = self.next_offset.take()?;
            self.read_batch(start)?;
        }
        self.batch.pop_front()
    }
}

#[test]
fn extents_overlap_only_where_the_same_offset_is_in_the_same_block() {
    let extent = |(logical, physical, length)| Extent { logical, physical, length, ..Extent::default() };
    let original = [(0, 100, 10), (20, 300, 10)].map(extent);
    // Its 4 and 5 were written anew, and so were all from 20 on.
    let changed = [(0, 100, 4), (4, 500, 2), (6, 106, 4), (20, 600, 10)].map(extent);
    assert_eq!(overlap(original.into_iter(), changed.into_iter()), 8);
    assert_eq!(overlap(changed.into_iter(), original.into_iter()), 8);
}
