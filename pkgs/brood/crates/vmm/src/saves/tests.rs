use super::*;
use std::os::unix::fs::MetadataExt;
use vm_memory::{GuestAddress, VolatileSlice};

const PAGES: usize = 4096;

pub fn saves() -> Saves {
    Saves::new(File::open("/proc/self/pagemap").unwrap())
}

struct Guest {
    memory: Memory,
    saves: Saves,
}

impl Guest {
    /// Its first region ends half-way through a huge page.
    fn blank() -> Self {
        let ranges = [(GuestAddress(0), 9 << 20), (GuestAddress(1 << 32), 7 << 20)];
        Self { memory: Memory::from_ranges(&ranges).unwrap(), saves: saves() }
    }

    fn loaded(saved: SavedMemory) -> Self {
        let mut guest = Self::blank();
        guest.saves.load(&guest.memory, saved).unwrap();
        guest
    }

    fn fill(&self, pages: Range<usize>, value: u8) {
        for span in spans(&self.memory, pages) {
            // SAFETY: the span lies in a region, which nothing else uses.
            unsafe { span.address.write_bytes(value, span.length) };
        }
    }

    /// As the balloon does.
    fn discard(&mut self, pages: Range<usize>) {
        let mut discards = Discards::default();
        for span in spans(&self.memory, pages) {
            // SAFETY: the span lies in a region, which nothing else uses.
            discards.discard(&unsafe { VolatileSlice::new(span.address, span.length) });
        }
        self.saves.note_discards(&self.memory, &discards);
    }

    fn has_same_bytes_as(&self, other: &Self) -> bool {
        live(&self.memory).0 == live(&other.memory).0
    }

    fn save_whole(&self) -> SavedMemory {
        let file = tempfile::tempfile().unwrap();
        self.saves.save_whole(&self.memory, &file).unwrap();
        SavedMemory::open_whole(file).unwrap()
    }

    fn save_changes(&mut self, can_share: bool) -> SavedMemory {
        let copy = |file: &File| file.try_clone().unwrap();
        let memory = tempfile::tempfile().unwrap();
        let map = tempfile::tempfile().unwrap();
        let files = ChangeFiles { memory_to_read: copy(&memory), memory, map: copy(&map) };
        let last = self.saves.save_changes(&self.memory, files, |_| can_share).unwrap();
        match last.diffs() {
            [] => SavedMemory::open_whole(copy(last.base())),
            diffs => SavedMemory::open_with_diffs(copy(last.base()), diffs.iter().map(copy).collect(), &map),
        }
        .unwrap()
    }
}

#[test]
fn a_booted_guests_first_save_is_a_sparse_base_and_its_next_is_a_diff() {
    let mut guest = Guest::blank();
    guest.fill(2303..2305, 7);
    let first = guest.save_changes(true);
    assert!(first.diffs().is_empty());
    assert!(first.base().metadata().unwrap().blocks() * 512 < 1 << 20);
    guest.fill(10..13, 8);
    let second = guest.save_changes(true);
    assert_eq!(second.diffs()[0].metadata().unwrap().len(), 3 * PAGE as u64);
    assert!(Guest::loaded(second).has_same_bytes_as(&guest));
}

#[test]
fn a_clones_writes_reach_no_file() {
    let mut parent = Guest::blank();
    parent.fill(0..600, 1);
    parent.save_changes(true);
    parent.fill(5..6, 2);
    parent.fill(100..200, 3);
    let saves = [parent.save_changes(true), parent.save_changes(true)];
    for saved in saves {
        let clone = Guest::loaded(saved);
        assert!(clone.has_same_bytes_as(&parent));
        clone.fill(0..700, 9);
    }
}

#[test]
fn a_clone_cannot_get_back_what_its_parent_had_wiped() {
    let mut parent = Guest::blank();
    parent.fill(5..6, 7);
    parent.save_changes(true);
    parent.fill(5..6, 0);
    let mut clone = Guest::loaded(parent.save_changes(true));
    clone.discard(0..PAGES);
    assert!(clone.has_same_bytes_as(&Guest::blank()));
}

#[test]
fn freeing_a_wiped_page_does_not_bring_back_what_the_guest_was_loaded_with() {
    let mut parent = Guest::blank();
    parent.fill(5..6, 7);
    let mut guest = Guest::loaded(parent.save_changes(true));
    guest.fill(5..6, 0);
    guest.discard(0..512);
    assert!(Guest::loaded(guest.save_changes(true)).has_same_bytes_as(&Guest::blank()));
    assert!(guest.has_same_bytes_as(&Guest::blank()));
}

#[test]
fn more_scattered_writes_than_one_scan_returns_are_all_found() {
    let template = Guest::blank();
    template.fill(0..PAGES / 2, 1);
    let mut guest = Guest::loaded(template.save_whole());
    (0..PAGES / 2).step_by(2).for_each(|page| guest.fill(page..page + 1, 2));
    let saved = guest.save_changes(true);
    assert_eq!(saved.runs().len(), PAGES / 4);
    assert!(Guest::loaded(saved).has_same_bytes_as(&guest));
}

#[test]
fn generations_that_write_discard_and_save_come_back_exactly() {
    let mut random = fastrand::Rng::with_seed(17);
    let mut guest = Guest::blank();
    guest.fill(0..1000, 1);
    for round in 0..60 {
        for _ in 0..10 {
            let start = random.usize(..PAGES);
            let longest = if random.bool() { 4 } else { 300 };
            let pages = start..PAGES.min(start + random.usize(1..longest));
            if random.u8(..3) == 0 { guest.discard(pages) } else { guest.fill(pages, random.u8(..4)) }
        }
        let saved = match random.u8(..12) {
            0 => guest.save_whole(),
            other => guest.save_changes(other > 1),
        };
        let clone = Guest::loaded(saved);
        assert!(clone.has_same_bytes_as(&guest), "round {round}");
        if random.u8(..4) == 0 {
            guest = clone;
        }
    }
}

#[test]
fn memory_of_another_size_is_refused() {
    let file = crate::memfd::file(&[1; PAGE]);
    let refusal = saves().load(&Guest::blank().memory, SavedMemory::open_whole(file).unwrap()).unwrap_err();
    assert!(refusal.to_string().contains("truncated"));
}
