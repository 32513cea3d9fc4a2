//! Forgets old guests' counts and rates in the filter.

use crate::elements::{self, METERS};
use crate::layout::Slot;
use crate::nftables::{Nftables, Transaction};
use anyhow::{Context, Result};
use rustix::io::Errno;

/// For each transaction, so that a change of policy never waits long for one.
const MAX_SLOTS: usize = 64;

pub fn forget(nftables: &Nftables, slots: &[Slot]) -> Result<()> {
    for chunk in slots.chunks(MAX_SLOTS) {
        let mut transaction = Transaction::default();
        for set in METERS {
            let elements = Vec::from_iter(chunk.iter().map(|&slot| elements::of_guest(set, slot)));
            transaction.delete_if_there(&elements);
        }
        match nftables.commit(&transaction) {
            // Someone has removed the table, and it will come back with empty sets.
            Ok(()) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error).context("cannot clear old guests' counts from the filter"),
        }
    }
    Ok(())
}
