//! The map, which says where each changed page lies.
//!
//! ```text
//! brood-memory-map 1\n      the format's version
//! payload                   postcard: a `Map`. A later release may append fields.
//! CRC-32 of all the above   4 bytes, little-endian
//! ```

use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::os::unix::fs::FileExt;

const HEADER: &[u8] = b"brood-memory-map 1\n";
pub const MAX_DIFFS: usize = 8;
/// Memory whose changes are more scattered than this is saved whole. Each run can cost its worker two mappings, and
/// Linux allows a process 65,530 by default.
pub const MAX_RUNS: usize = 16_384;
const MAX_BYTES: u64 = 1 << 20;

/// Pages that follow each other both in the guest and in a diff.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub first_page: usize,
    pub page_count: usize,
    /// Diffs are numbered from 0.
    pub diff: usize,
    pub first_page_in_diff: usize,
}

impl Run {
    pub fn pages(&self) -> Range<usize> {
        self.first_page..self.first_page + self.page_count
    }

    /// Returns the part of the run that has these pages of it.
    pub(crate) fn part(&self, pages: Range<usize>) -> Self {
        Self {
            first_page: pages.start,
            page_count: pages.len(),
            diff: self.diff,
            first_page_in_diff: self.first_page_in_diff + (pages.start - self.first_page),
        }
    }
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Map {
    /// How many pages each diff has, including those that later diffs have replaced.
    pub diff_sizes: Vec<usize>,
    /// They are in order, and do not overlap.
    pub runs: Vec<Run>,
}

pub fn damaged(what: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidData, what.into())
}

impl Map {
    pub fn write(&self, file: &File) -> Result<()> {
        let mut bytes = postcard::to_extend(self, HEADER.to_vec()).map_err(Error::other)?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        file.write_all_at(&bytes, 0)
    }

    /// The file may be hostile. `page_count` is the size of the base.
    pub fn read(file: &File, page_count: usize) -> Result<Self> {
        let corrupt = || damaged("its memory map is truncated or corrupt");
        let length = file.metadata()?.len();
        if length > MAX_BYTES {
            return Err(damaged(format!("its memory map is over the limit of {MAX_BYTES} bytes")));
        }
        let mut bytes = vec![0; usize::try_from(length).map_err(Error::other)?];
        file.read_exact_at(&mut bytes, 0)?;
        let (body, checksum) = bytes.split_last_chunk().ok_or_else(corrupt)?;
        if crc32fast::hash(body) != u32::from_le_bytes(*checksum) {
            return Err(corrupt());
        }
        let payload =
            body.strip_prefix(HEADER).ok_or_else(|| damaged("its memory map is from a later release"))?;
        let (map, _later_fields) = postcard::take_from_bytes::<Self>(payload).map_err(|_| corrupt())?;
        if map.is_sound(page_count) { Ok(map) } else { Err(corrupt()) }
    }

    fn is_sound(&self, page_count: usize) -> bool {
        let fits = |first: usize, count: usize, size: usize| first <= size && count <= size - first;
        let is_in_bounds = |run: &Run| {
            let diff_size = self.diff_sizes.get(run.diff).copied().unwrap_or(0);
            run.page_count > 0
                && fits(run.first_page, run.page_count, page_count)
                && fits(run.first_page_in_diff, run.page_count, diff_size)
        };
        self.diff_sizes.len() <= MAX_DIFFS
            && self.diff_sizes.iter().all(|size| *size <= page_count)
            && self.runs.len() <= MAX_RUNS
            && self.runs.iter().all(is_in_bounds)
            && self.runs.windows(2).all(|pair| pair[0].pages().end <= pair[1].first_page)
    }

    /// Returns the parts of its runs that lie within these pages.
    pub fn runs_within(&self, pages: Range<usize>) -> impl Iterator<Item = Run> {
        let first = self.runs.partition_point(|run| run.pages().end <= pages.start);
        let overlapping = self.runs[first..].iter().take_while(move |run| run.first_page < pages.end);
        let parts = overlapping
            .map(move |run| (run, run.first_page.max(pages.start)..run.pages().end.min(pages.end)));
        parts.filter(|(_, part)| !part.is_empty()).map(|(run, part)| run.part(part))
    }
}
