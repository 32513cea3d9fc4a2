use crate::map::{MAX_RUNS, Map};
use crate::pages::offset_of;
use crate::{LiveMemory, MAX_DIFFS, PAGE, PageSet, Plan, Run, SavedMemory, write_whole};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

const PAGES: usize = 1300;

fn empty_file() -> File {
    tempfile::tempfile().unwrap()
}

fn file_of(bytes: &[u8]) -> File {
    let file = empty_file();
    file.write_all_at(bytes, 0).unwrap();
    file
}

fn page_set(pages: Range<usize>) -> PageSet {
    [pages].into_iter().collect()
}

/// It has two regions, and the first ends half-way through a piece.
fn live(bytes: &[u8]) -> LiveMemory<'_> {
    let (low, high) = bytes.split_at(700 * PAGE);
    LiveMemory(vec![low, high])
}

fn flattened(saved: &SavedMemory) -> Vec<u8> {
    let mut whole = vec![0; saved.page_count() * PAGE];
    let copy = |offset: u64, bytes: &[u8]| {
        whole[usize::try_from(offset).unwrap()..][..bytes.len()].copy_from_slice(bytes);
        std::io::Result::Ok(())
    };
    saved.flatten(copy).unwrap();
    whole
}

struct Guest {
    bytes: Vec<u8>,
    touched: Vec<Range<usize>>,
    last: SavedMemory,
}

impl Guest {
    /// Its base has a full piece, an empty one and a sparse one.
    fn new() -> Self {
        let mut bytes = vec![0; PAGES * PAGE];
        bytes[..300 * PAGE].fill(1);
        bytes[1100 * PAGE] = 2;
        let base = empty_file();
        write_whole(&live(&bytes), &page_set(0..PAGES), &base).unwrap();
        Self { bytes, touched: Vec::new(), last: SavedMemory::open_whole(base).unwrap() }
    }

    fn fill(&mut self, pages: Range<usize>, value: u8) {
        self.bytes[pages.start * PAGE..pages.end * PAGE].fill(value);
        self.touched.push(pages);
    }

    /// Returns the save as a later reader finds it, and how many pages it wrote.
    fn save(&mut self, can_share: impl Fn(&File) -> bool) -> (SavedMemory, u64) {
        let suspects = self.touched.iter().cloned().collect();
        let live = live(&self.bytes);
        let Some(plan) = Plan::new(&self.last, &live, &suspects, can_share).unwrap() else {
            let base = empty_file();
            write_whole(&live, &suspects.union(&self.last.pages_in_use()), &base).unwrap();
            self.last = SavedMemory::open_whole(base.try_clone().unwrap()).unwrap();
            return (SavedMemory::open_whole(base).unwrap(), PAGES as u64);
        };
        let diff = empty_file();
        let map = empty_file();
        plan.write(&live, &diff, &map).unwrap();
        let written = diff.metadata().unwrap().len() / PAGE as u64;
        plan.apply(&mut self.last, diff);
        let diffs = self.last.diffs().iter().map(|diff| diff.try_clone().unwrap()).collect();
        (SavedMemory::open_with_diffs(self.last.base().try_clone().unwrap(), diffs, &map).unwrap(), written)
    }
}

#[test]
fn a_whole_file_is_sparse_and_has_every_byte() {
    let guest = Guest::new();
    assert!(flattened(&guest.last) == guest.bytes);
    assert_eq!(Vec::from_iter(guest.last.base_data().ranges()), [0..512, 1024..PAGES]);
    assert!(guest.last.base().metadata().unwrap().blocks() * 512 < offset_of(600));
}

#[test]
fn a_save_writes_only_the_pages_that_changed_since_the_last() {
    let mut guest = Guest::new();
    guest.fill(0..10, 1);
    guest.fill(600..650, 0);
    assert_eq!(guest.save(|_| true).1, 0);
    guest.fill(690..710, 7);
    guest.fill(5..6, 0);
    assert_eq!(guest.save(|_| true).1, 21);
    guest.fill(700..702, 8);
    assert_eq!(guest.save(|_| true).1, 2);
    guest.fill(5..6, 1);
    assert_eq!(guest.save(|_| true).1, 0);
    assert_eq!(guest.last.runs().iter().map(|run| run.page_count).sum::<usize>(), 20);
}

#[test]
fn a_diff_that_cannot_be_shared_is_written_again() {
    let mut guest = Guest::new();
    guest.fill(400..420, 7);
    guest.save(|_| true);
    guest.touched.clear();
    let (saved, written) = guest.save(|_| false);
    assert_eq!((written, saved.diffs().len()), (20, 1));
    assert!(flattened(&saved) == guest.bytes);
}

#[test]
fn files_that_would_outgrow_the_memory_become_a_new_base() {
    let mut guest = Guest::new();
    guest.fill(0..800, 7);
    assert_eq!(guest.save(|_| true).0.diffs().len(), 1);
    guest.fill(800..900, 7);
    let (saved, _) = guest.save(|_| true);
    assert!(saved.diffs().is_empty() && flattened(&saved) == guest.bytes);
}

#[test]
fn every_save_of_a_long_history_stays_right_and_bounded() {
    for seed in 0..3 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut guest = Guest::new();
        let mut history = Vec::new();
        for round in 0..30 {
            if random.bool() {
                guest.touched.clear();
            }
            for _ in 0..random.usize(..12) {
                let start = random.usize(..PAGES);
                guest.fill(start..PAGES.min(start + random.usize(1..40)), random.u8(..4));
            }
            let can_share = random.u8(..20) > 0;
            let (saved, _) = guest.save(|_| can_share);
            let needed: usize = saved.runs().iter().map(|run| run.page_count).sum();
            assert!(saved.diffs().len() <= MAX_DIFFS);
            assert!(saved.map.diff_sizes.iter().sum::<usize>() <= 2 * needed);
            assert!(flattened(&saved) == guest.bytes, "seed {seed}, round {round}");
            if round % 10 == 0 {
                history.push((saved, guest.bytes.clone()));
            }
        }
        assert!(history.iter().all(|(saved, bytes)| flattened(saved) == *bytes));
    }
}

#[test]
fn changes_that_are_too_scattered_get_no_plan() {
    let changed_and_not = [[7; PAGE], [0; PAGE]].concat();
    let live = LiveMemory(vec![&changed_and_not]);
    let pages = 2 * MAX_RUNS + 2;
    let base = empty_file();
    base.set_len(offset_of(pages)).unwrap();
    let mut last = SavedMemory::open_whole(base).unwrap();
    let run = |number| Run { first_page: 2 * number, page_count: 1, diff: 0, first_page_in_diff: number - 1 };
    last.map = Map { diff_sizes: vec![MAX_RUNS], runs: (1..=MAX_RUNS).map(run).collect() };
    last.diffs = vec![empty_file()];
    assert!(Plan::new(&last, &live, &PageSet::default(), |_| true).unwrap().is_some());
    assert!(Plan::new(&last, &live, &page_set(0..2), |_| true).unwrap().is_none());
}

/// Version 1 of a map that has the pages 3 and 4 at the end of a diff of 3 pages, with `more` after its fields.
fn released_map(more: &[u8]) -> Vec<u8> {
    let mut bytes = [b"brood-memory-map 1\n", &[1, 3, 1, 3, 2, 0, 1][..], more].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fn open_released(map: &[u8], diff_pages: &[usize]) -> std::io::Result<SavedMemory> {
    let diffs = diff_pages.iter().map(|pages| file_of(&vec![9; pages * PAGE])).collect();
    SavedMemory::open_with_diffs(file_of(&[1; 6 * PAGE]), diffs, &file_of(map))
}

#[test]
fn version_1_stays_readable_also_with_later_fields() {
    for more in [&[][..], b"later"] {
        let whole = flattened(&open_released(&released_map(more), &[3]).unwrap());
        assert_eq!(Vec::from_iter(whole.into_iter().step_by(PAGE)), [1, 1, 1, 9, 9, 1]);
    }
}

#[test]
fn a_damaged_map_and_a_missing_or_truncated_diff_are_refused() {
    let map = released_map(&[]);
    for at in 0..map.len() {
        let mut changed = map.clone();
        changed[at] ^= 1;
        assert!(open_released(&changed, &[3]).is_err());
        assert!(open_released(&map[..at], &[3]).is_err());
    }
    for diff_pages in [&[][..], &[2], &[3, 3]] {
        assert!(open_released(&map, diff_pages).is_err());
    }
}

#[test]
fn a_map_that_points_outside_its_files_is_refused() {
    let good = Run { first_page: 2, page_count: 2, diff: 0, first_page_in_diff: 0 };
    let read = |runs: &[Run]| {
        let file = empty_file();
        Map { diff_sizes: vec![3], runs: runs.into() }.write(&file).unwrap();
        Map::read(&file, 6)
    };
    assert!(read(&[good]).is_ok());
    for runs in [
        &[Run { first_page: 5, ..good }][..],
        &[Run { first_page: usize::MAX, ..good }],
        &[Run { page_count: 0, ..good }],
        &[Run { page_count: usize::MAX, ..good }],
        &[Run { diff: 1, ..good }],
        &[Run { first_page_in_diff: 2, ..good }],
        &[good, Run { first_page: 3, ..good }],
    ] {
        assert!(read(runs).is_err(), "{runs:?}");
    }
}
