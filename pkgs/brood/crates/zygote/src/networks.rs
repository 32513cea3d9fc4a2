//! The workers' network namespaces, each of which holds nothing but a loopback device that is down.
//!
//! Making one and tearing it down costs more than all the rest of the jail, under locks that the whole host shares. A
//! worker has no capability with which to change its own. So a namespace belongs to a slot, as a uid does, and goes to
//! the slot's next worker once the last one is gone. The zygote forgets them all whenever it re-executes itself.

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, openat};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

#[derive(Default)]
pub struct Networks(BTreeMap<u32, OwnedFd>);

impl Networks {
    /// `proc` is the folder `/proc`.
    pub fn of_slot(&mut self, slot: u32, proc: BorrowedFd) -> Result<BorrowedFd<'_>> {
        let network: &OwnedFd = match self.0.entry(slot) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(make(proc).context("cannot make a network namespace")?),
        };
        Ok(network.as_fd())
    }
}

fn make(proc: BorrowedFd) -> Result<OwnedFd> {
    let open_current = || openat(proc, "self/ns/net", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    let home = open_current()?;
    // SAFETY: unsharing is only unsound for the descriptor table, which this leaves alone.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
    let made = open_current();
    move_into_link_name_space(home.as_fd(), Some(LinkNameSpaceType::Network))?;
    Ok(made?)
}
