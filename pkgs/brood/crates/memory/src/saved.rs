//! Reading saved memory.

use crate::map::{Map, Run, damaged};
use crate::pages::{PAGE, PAGES_PER_PIECE, PageSet, offset_of};
use crate::whole::parts_to_store;
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use std::fs::File;
use std::io::{Error, Result};
use std::ops::Range;
use std::os::unix::fs::FileExt;

pub struct SavedMemory {
    pub(crate) base: File,
    /// The pieces of the base that are not wholly holes. Reading a hole would fill the page cache with zeros.
    pub(crate) base_data: PageSet,
    pub(crate) page_count: usize,
    pub(crate) diffs: Vec<File>,
    pub(crate) map: Map,
}

impl SavedMemory {
    pub fn open_whole(base: File) -> Result<Self> {
        let length = usize::try_from(base.metadata()?.len()).map_err(Error::other)?;
        if length % PAGE != 0 {
            return Err(damaged(format!("its memory file is truncated: {length} bytes")));
        }
        let page_count = length / PAGE;
        let base_data = find_data(&base, page_count)?;
        Ok(Self { base, base_data, page_count, diffs: Vec::new(), map: Map::default() })
    }

    pub fn open_with_diffs(base: File, diffs: Vec<File>, map: &File) -> Result<Self> {
        let whole = Self::open_whole(base)?;
        let map = Map::read(map, whole.page_count)?;
        let expected = map.diff_sizes.len();
        if diffs.len() != expected {
            return Err(damaged(format!("its memory has {} diffs, not {expected}", diffs.len())));
        }
        for (diff, size) in diffs.iter().zip(&map.diff_sizes) {
            if diff.metadata()?.len() != offset_of(*size) {
                return Err(damaged("a diff of its memory is truncated"));
            }
        }
        Ok(Self { diffs, map, ..whole })
    }

    pub fn page_count(&self) -> usize {
        self.page_count
    }

    pub fn base(&self) -> &File {
        &self.base
    }

    /// Returns where the base has data, rounded out to huge pages.
    pub fn base_data(&self) -> &PageSet {
        &self.base_data
    }

    pub fn diffs(&self) -> &[File] {
        &self.diffs
    }

    pub fn runs(&self) -> &[Run] {
        &self.map.runs
    }

    /// Every other page is all zeros.
    pub fn pages_in_use(&self) -> PageSet {
        self.base_data.ranges().chain(self.runs().iter().map(Run::pages)).collect()
    }

    /// Passes on what a whole file would hold, in order, as offsets and bytes. The rest of that file is holes.
    pub fn flatten<E: From<Error>>(
        &self,
        mut write: impl FnMut(u64, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let mut buffer = vec![0; PAGES_PER_PIECE * PAGE];
        for piece in self.pages_in_use().pieces(self.page_count) {
            let bytes = &mut buffer[..piece.len() * PAGE];
            self.read(piece.clone(), bytes)?;
            for part in parts_to_store(bytes) {
                write(offset_of(piece.start) + part.start as u64, &bytes[part])?;
            }
        }
        Ok(())
    }

    /// The pages must lie within one piece.
    fn read(&self, pages: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        if self.base_data.contains(pages.start) {
            self.base.read_exact_at(bytes, offset_of(pages.start))?;
        } else {
            bytes.fill(0);
        }
        for run in self.map.runs_within(pages.clone()) {
            let start = (run.first_page - pages.start) * PAGE;
            self.read_run(&run, &mut bytes[start..][..run.page_count * PAGE])?;
        }
        Ok(())
    }

    pub(crate) fn read_run(&self, run: &Run, bytes: &mut [u8]) -> Result<()> {
        self.diffs[run.diff].read_exact_at(bytes, offset_of(run.first_page_in_diff))
    }
}

fn find_data(base: &File, page_count: usize) -> Result<PageSet> {
    let mut pieces = Vec::new();
    let mut next = 0;
    while next < page_count {
        let data = match seek(base, SeekFrom::Data(offset_of(next))) {
            Err(Errno::NXIO) => break,
            data => usize::try_from(data?).map_err(Error::other)? / PAGE,
        };
        let start = data - data % PAGES_PER_PIECE;
        next = page_count.min(start + PAGES_PER_PIECE);
        pieces.push(start..next);
    }
    Ok(pieces.into_iter().collect())
}
