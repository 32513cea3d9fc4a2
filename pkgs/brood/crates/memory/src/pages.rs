//! Pages, which are numbered from the start of a guest's memory with no gaps.

use std::ops::Range;

pub const PAGE: usize = 4096;
/// A piece is as large as a huge page. A base is written and mapped piece by piece.
pub const PAGES_PER_PIECE: usize = 512;

pub fn offset_of(page: usize) -> u64 {
    (page * PAGE) as u64
}

/// Its ranges are in order, and do not touch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PageSet(Vec<Range<usize>>);

impl PageSet {
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.0.iter().cloned()
    }

    pub fn union(&self, other: &Self) -> Self {
        self.ranges().chain(other.ranges()).collect()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let mut shared = Vec::new();
        for ours in self.ranges() {
            let first = other.0.partition_point(|theirs| theirs.end <= ours.start);
            for theirs in other.0[first..].iter().take_while(|theirs| theirs.start < ours.end) {
                shared.push(ours.start.max(theirs.start)..ours.end.min(theirs.end));
            }
        }
        Self(shared)
    }

    pub fn contains(&self, page: usize) -> bool {
        let next = self.0.partition_point(|range| range.end <= page);
        self.0.get(next).is_some_and(|range| range.contains(&page))
    }

    /// Lists the pieces that have any of these pages, in a memory of `page_count` pages.
    pub fn pieces(&self, page_count: usize) -> Vec<Range<usize>> {
        let numbers =
            self.ranges().flat_map(|it| it.start / PAGES_PER_PIECE..it.end.div_ceil(PAGES_PER_PIECE));
        let mut starts: Vec<_> = numbers.map(|number| number * PAGES_PER_PIECE).collect();
        starts.dedup();
        starts.into_iter().map(|start| start..page_count.min(start + PAGES_PER_PIECE)).collect()
    }
}

impl FromIterator<Range<usize>> for PageSet {
    fn from_iter<I: IntoIterator<Item = Range<usize>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_by_key(|range| range.start);
        let mut merged = Vec::<Range<usize>>::new();
        for range in ranges {
            match merged.last_mut() {
                Some(last) if range.start <= last.end => last.end = last.end.max(range.end),
                _ => merged.push(range),
            }
        }
        Self(merged)
    }
}
