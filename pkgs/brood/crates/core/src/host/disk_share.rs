//! How far each party may fill the host's disk.
//!
//! A party stops while a sixteenth of what it holds is still free above the reserve, so others can go on working. One
//! that holds under an eighth of what is free has not caused any shortage, and may write into the reserve. Only a
//! party's very first writes may take from the room that is kept for a shutdown.

use crate::error::Result;
use crate::host::capacity::Capacity;
use crate::refuse;

const HEADROOM: u64 = 16;
const SMALL: u64 = 8;
const FIRST_BYTES: u64 = 16 << 20;
/// No party may take these, which are for the database.
const LAST_BYTES: u64 = 16 << 20;

/// The room on the host's disk, in bytes.
#[derive(Clone, Copy, PartialEq)]
pub struct Disk {
    pub free: u64,
    pub reserve: u64,
    /// The part of the reserve that is kept for a shutdown.
    pub for_pauses: u64,
}

impl Disk {
    pub fn of(capacity: &Capacity) -> Result<Self> {
        let now = capacity.describe()?;
        let for_pauses = capacity.mib_for_pauses() << 20;
        Ok(Self { free: now.disk_free_mib << 20, reserve: now.disk_reserve_mib << 20, for_pauses })
    }

    /// Returns the free space at which a party that holds so much now would have to stop, were it the only one to
    /// write. So it cannot pass its share between two looks, however fast it is.
    pub fn floor(self, held: u64) -> u64 {
        let spare = self.free.saturating_sub(self.reserve);
        let with_headroom = self.reserve + (held + spare) / (HEADROOM + 1);
        let above_pauses = self.free.saturating_sub(self.for_pauses);
        let while_small = self.for_pauses + (held + above_pauses) / (SMALL + 1) * SMALL;
        let at_first = (held + self.free).saturating_sub(FIRST_BYTES);
        let floor = with_headroom.min(while_small);
        let floor = if held < FIRST_BYTES { floor.min(at_first) } else { floor };
        floor.max(LAST_BYTES)
    }
}

/// Checks that a key that holds so many bytes may store more.
pub fn check_share(capacity: &Capacity, held: u64) -> Result<()> {
    let disk = Disk::of(capacity)?;
    if disk.floor(held) > disk.free {
        refuse!(
            AtCapacity,
            "this host's disk is full for the key: it has {} MiB free, and the key holds {} MiB",
            disk.free >> 20,
            held >> 20
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// Writes until the party has to wait, and returns what it then holds.
    fn fill(disk: &mut Disk, mut held: u64) -> u64 {
        for _ in 0..10 {
            let written = disk.free.saturating_sub(disk.floor(held));
            disk.free -= written;
            held += written;
        }
        held
    }

    #[test]
    fn a_party_that_writes_without_end_leaves_room_for_others_to_create_and_write() {
        let mut disk = Disk { free: 172 * GIB, reserve: 2 * GIB, for_pauses: GIB };
        assert_eq!(fill(&mut disk, 0), 160 * GIB);
        assert_eq!(disk.free - disk.reserve, 10 * GIB);
        assert!(fill(&mut disk, GIB) > 10 * GIB && disk.free > disk.reserve);
    }

    #[test]
    fn the_room_for_a_shutdown_gives_a_party_only_its_first_writes() {
        let mut disk = Disk { free: 200 * GIB, reserve: 201 * GIB, for_pauses: 200 * GIB };
        assert_eq!(fill(&mut disk, 0), FIRST_BYTES);
    }

    #[test]
    fn within_the_reserve_only_small_parties_write_and_the_database_keeps_its_room() {
        let mut disk = Disk { free: 180 << 20, reserve: GIB, for_pauses: 0 };
        assert_eq!(fill(&mut disk, GIB), GIB);
        assert_eq!(fill(&mut disk, 0), 20 << 20);
        for _ in 0..100 {
            fill(&mut disk, 0);
        }
        assert_eq!(disk.free, LAST_BYTES);
    }
}
