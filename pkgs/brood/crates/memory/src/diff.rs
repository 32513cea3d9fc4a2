//! Saving only what has changed since the last save.

use crate::live::LiveMemory;
use crate::map::{MAX_DIFFS, MAX_RUNS, Map, Run};
use crate::pages::{PAGE, PageSet, offset_of};
use crate::saved::SavedMemory;
use std::fs::File;
use std::io::{ErrorKind, IoSlice, Result, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// Pages are compared this many at a time. It divides a piece, and the buffers stay in the CPU's cache.
const PAGES_PER_STEP: usize = 32;
/// Stands for the new diff, until it is known which number that gets.
const NEW: usize = usize::MAX;

/// What the next save is to consist of.
pub struct Plan {
    /// The numbers of the earlier diffs that it goes on using. The new diff comes after those.
    kept_diffs: Vec<usize>,
    map: Map,
}

impl Plan {
    /// Only the `suspects` may differ between `last` and `live`. The save uses an earlier diff only if `can_share` agrees.
    /// Returns `None` if the changes are too scattered for a map, or if the files would be over a quarter larger than the
    /// memory itself.
    pub fn new(
        last: &SavedMemory,
        live: &LiveMemory,
        suspects: &PageSet,
        can_share: impl Fn(&File) -> bool,
    ) -> Result<Option<Self>> {
        let Some(runs) = find_changes(last, live, suspects)? else { return Ok(None) };
        let kept_diffs = choose_diffs(last, &runs, can_share);
        let mut diff_sizes: Vec<_> = kept_diffs.iter().map(|diff| last.map.diff_sizes[*diff]).collect();
        let mut new_size = 0;
        let mut renumbered = Vec::new();
        for run in runs {
            if let Some(diff) = kept_diffs.iter().position(|kept| *kept == run.diff) {
                append(&mut renumbered, Run { diff, ..run });
            } else {
                append(&mut renumbered, Run { diff: kept_diffs.len(), first_page_in_diff: new_size, ..run });
                new_size += run.page_count;
            }
        }
        diff_sizes.push(new_size);
        let base_size: usize = last.base_data.ranges().map(|pages| pages.len()).sum();
        if base_size + diff_sizes.iter().sum::<usize>() > last.page_count + last.page_count / 4 {
            return Ok(None);
        }
        Ok(Some(Self { kept_diffs, map: Map { diff_sizes, runs: renumbered } }))
    }

    /// Writes the new diff and the map, into two empty files.
    pub fn write(&self, live: &LiveMemory, mut diff: &File, map: &File) -> Result<()> {
        let new_runs = self.map.runs.iter().filter(|run| run.diff == self.kept_diffs.len());
        let mut slices: Vec<_> =
            new_runs.flat_map(|run| live.slices(run.pages())).map(IoSlice::new).collect();
        let mut left = &mut slices[..];
        while !left.is_empty() {
            match diff.write_vectored(left) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => IoSlice::advance_slices(&mut left, written),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.map.write(map)
    }

    /// Turns the last save into the one that has just been written.
    pub fn apply(self, last: &mut SavedMemory, new_diff: File) {
        let numbered = std::mem::take(&mut last.diffs).into_iter().enumerate();
        let kept = numbered.filter(|(number, _)| self.kept_diffs.contains(number)).map(|(_, diff)| diff);
        last.diffs = kept.chain([new_diff]).collect();
        last.map = self.map;
    }
}

/// Lists the pages that are unlike the base's. Those that no earlier diff has either are in the diff [`NEW`].
fn find_changes(last: &SavedMemory, live: &LiveMemory, suspects: &PageSet) -> Result<Option<Vec<Run>>> {
    let mut comparer = Comparer::new(last);
    let mut runs = Vec::new();
    let mut next = 0;
    for range in suspects.ranges() {
        last.map.runs_within(next..range.start).for_each(|run| append(&mut runs, run));
        next = range.start;
        while next < range.end {
            let step = next..range.end.min((next + 1).next_multiple_of(PAGES_PER_STEP));
            next = step.end;
            comparer.compare(live, step, &mut runs)?;
            if runs.len() > MAX_RUNS {
                return Ok(None);
            }
        }
    }
    last.map.runs_within(next..last.page_count).for_each(|run| append(&mut runs, run));
    Ok((runs.len() <= MAX_RUNS).then_some(runs))
}

struct Comparer<'a> {
    last: &'a SavedMemory,
    base_buffer: Vec<u8>,
    diff_buffer: Vec<u8>,
}

impl<'a> Comparer<'a> {
    fn new(last: &'a SavedMemory) -> Self {
        let buffer = || vec![0; PAGES_PER_STEP * PAGE];
        Self { last, base_buffer: buffer(), diff_buffer: buffer() }
    }

    /// Appends to `runs` each page of the step that is unlike the base's.
    fn compare(&mut self, live: &LiveMemory, step: Range<usize>, runs: &mut Vec<Run>) -> Result<()> {
        let in_buffer =
            |pages: Range<usize>| (pages.start - step.start) * PAGE..(pages.end - step.start) * PAGE;
        let base_has_data = self.last.base_data.contains(step.start);
        if base_has_data {
            self.last
                .base
                .read_exact_at(&mut self.base_buffer[in_buffer(step.clone())], offset_of(step.start))?;
        }
        let earlier_runs: Vec<_> = self.last.map.runs_within(step.clone()).collect();
        for run in &earlier_runs {
            self.last.read_run(run, &mut self.diff_buffer[in_buffer(run.pages())])?;
        }

        let live_pages = live.slices(step.clone()).flat_map(|bytes| bytes.chunks(PAGE));
        for (page, bytes) in step.clone().zip(live_pages) {
            let this_page = page..page + 1;
            let in_base =
                if base_has_data { &self.base_buffer[in_buffer(this_page.clone())] } else { &[0; PAGE] };
            if bytes == in_base {
                continue;
            }
            let earlier_run = earlier_runs.iter().find(|run| run.pages().contains(&page));
            match earlier_run {
                Some(run) if *bytes == self.diff_buffer[in_buffer(this_page.clone())] => {
                    append(runs, run.part(this_page))
                }
                _ => {
                    append(runs, Run { first_page: page, page_count: 1, diff: NEW, first_page_in_diff: page })
                }
            }
        }
        Ok(())
    }
}

/// Picks the earlier diffs to go on using. What is still needed of the others is written again.
fn choose_diffs(last: &SavedMemory, runs: &[Run], can_share: impl Fn(&File) -> bool) -> Vec<usize> {
    let mut needed_pages = vec![0; last.diffs.len()];
    for run in runs.iter().filter(|run| run.diff != NEW) {
        needed_pages[run.diff] += run.page_count;
    }
    // So the diffs of a save never take more than twice the room that its changes need.
    let is_mostly_needed = |diff: usize| 2 * needed_pages[diff] > last.map.diff_sizes[diff];
    let mut kept: Vec<_> = (0..last.diffs.len())
        .filter(|diff| is_mostly_needed(*diff) && can_share(&last.diffs[*diff]))
        .collect();
    // To make way for the new diff, the one goes that is cheapest to write again.
    kept.sort_by_key(|diff| std::cmp::Reverse(needed_pages[*diff]));
    kept.truncate(MAX_DIFFS - 1);
    kept.sort_unstable();
    kept
}

/// Adds a run, or makes the last one longer where this continues it.
fn append(runs: &mut Vec<Run>, run: Run) {
    let continues = |last: &Run| {
        last.diff == run.diff
            && last.pages().end == run.first_page
            && last.first_page_in_diff + last.page_count == run.first_page_in_diff
    };
    match runs.last_mut() {
        Some(last) if continues(last) => last.page_count += run.page_count,
        _ => runs.push(run),
    }
}
