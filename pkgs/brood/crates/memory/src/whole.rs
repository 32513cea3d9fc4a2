//! Writing all of a guest's memory into one sparse file.

use crate::live::LiveMemory;
use crate::pages::{PAGE, PageSet, offset_of};
use std::fs::File;
use std::io::Result;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Writes into an empty file. All pages but those `in_use` must be zeros, and most of them are not even read.
pub fn write_whole(live: &LiveMemory, in_use: &PageSet, file: &File) -> Result<()> {
    // First, because a file system may break up a write that makes the file longer.
    file.set_len(offset_of(live.page_count()))?;
    for piece in in_use.pieces(live.page_count()) {
        let mut offset = offset_of(piece.start);
        for bytes in live.slices(piece) {
            for part in parts_to_store(bytes) {
                file.write_all_at(&bytes[part.clone()], offset + part.start as u64)?;
            }
            offset += bytes.len() as u64;
        }
    }
    Ok(())
}

/// Leaves out the pages of a piece that are all zeros, unless the piece is a quarter full. Such a piece goes out in one
/// write, so that the page cache holds it as a huge page.
pub(crate) fn parts_to_store(piece: &[u8]) -> Vec<Range<usize>> {
    let used = piece.chunks(PAGE).enumerate().filter(|(_, page)| *page != [0; PAGE]);
    let mut used: Vec<_> = used.map(|(number, _)| number..number + 1).collect();
    if 4 * used.len() * PAGE >= piece.len() {
        used.push(0..piece.len() / PAGE);
    }
    let used = PageSet::from_iter(used);
    used.ranges().map(|pages| pages.start * PAGE..pages.end * PAGE).collect()
}
