//! The memory of a guest that stands still.

use crate::pages::PAGE;
use std::ops::Range;

/// The guest's regions, in order. Each is a whole number of pages.
pub struct LiveMemory<'a>(pub Vec<&'a [u8]>);

impl<'a> LiveMemory<'a> {
    pub fn page_count(&self) -> usize {
        self.0.iter().map(|region| region.len() / PAGE).sum()
    }

    /// Returns the bytes of these pages, as one slice for each region that they lie in.
    pub fn slices(&self, pages: Range<usize>) -> impl Iterator<Item = &'a [u8]> {
        let mut region_start = 0;
        self.0.iter().filter_map(move |region| {
            let start = (pages.start * PAGE).saturating_sub(region_start);
            let end = (pages.end * PAGE).saturating_sub(region_start).min(region.len());
            region_start += region.len();
            (start < end).then(|| &region[start..end])
        })
    }
}
