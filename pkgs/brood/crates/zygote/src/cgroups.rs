//! The workers' cgroups, named `ID.SLOT`, where the slot gives the worker's uid.
//!
//! They are the zygote's only state. A cgroup stays until its worker is gone, so a restarted zygote
//! learns from their names which workers live and which uids are taken.

use anyhow::{Context, Result, ensure};
use brood_proto::zygote::{MAX_WORKERS, is_worker_id};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{AtFlags, Dir, Mode, OFlags, mkdirat, openat, unlinkat};
use rustix::io::pread;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// In a range that neither systemd nor the usual subordinate ids use.
const FIRST_UID: u32 = 1_900_000_000;

struct Entry {
    id: String,
    events: OwnedFd,
}

pub struct Cgroups {
    root: File,
    /// Watches each `cgroup.events`, under its slot.
    changes: OwnedFd,
    slots: BTreeMap<u32, Entry>,
}

/// A new, empty cgroup.
pub struct Reserved {
    pub slot: u32,
    pub uid: u32,
    pub folder: OwnedFd,
}

impl Cgroups {
    pub fn open(path: &str) -> Result<Self> {
        let root = File::open(path)
            .with_context(|| format!("cannot open {path}; is brood-workers.service running?"))?;
        let mut cgroups =
            Self { root, changes: epoll::create(CreateFlags::CLOEXEC)?, slots: BTreeMap::new() };
        for entry in Dir::read_from(&cgroups.root)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if let Some((id, Ok(slot))) = name.split_once('.').map(|(id, slot)| (id, slot.parse())) {
                cgroups.watch(id, slot)?;
                cgroups.remove_if_empty(slot);
            }
        }
        Ok(cgroups)
    }

    fn open_in(&self, id: &str, slot: u32, file: &str, access: OFlags) -> rustix::io::Result<OwnedFd> {
        openat(&self.root, format!("{id}.{slot}/{file}"), access | OFlags::CLOEXEC, Mode::empty())
    }

    fn watch(&mut self, id: &str, slot: u32) -> Result<()> {
        let events = self.open_in(id, slot, "cgroup.events", OFlags::RDONLY)?;
        epoll::add(&self.changes, &events, EventData::new_u64(slot.into()), EventFlags::PRI)?;
        self.slots.insert(slot, Entry { id: id.into(), events });
        Ok(())
    }

    fn slot_of(&self, id: &str) -> Option<u32> {
        self.slots.iter().find(|(_, entry)| entry.id == id).map(|(slot, _)| *slot)
    }

    pub fn reserve(&mut self, id: &str) -> Result<Reserved> {
        ensure!(is_worker_id(id), "{id:?} is not a worker id");
        ensure!(self.slot_of(id).is_none(), "the worker {id} exists already");
        let slot = (0..MAX_WORKERS).find(|slot| !self.slots.contains_key(slot));
        let slot = slot.with_context(|| format!("this host has its limit of {MAX_WORKERS} workers"))?;
        mkdirat(&self.root, format!("{id}.{slot}"), Mode::from(0o755))
            .context("cannot make the worker's cgroup")?;
        self.watch(id, slot)?;
        Ok(Reserved { slot, uid: FIRST_UID + slot, folder: self.open_in(id, slot, ".", OFlags::DIRECTORY)? })
    }

    pub fn kill(&self, id: &str) -> Result<()> {
        if let Some(slot) = self.slot_of(id) {
            rustix::io::write(self.open_in(id, slot, "cgroup.kill", OFlags::WRONLY)?, b"1")?;
        }
        Ok(())
    }

    /// Each living worker's id and pid.
    pub fn list(&self) -> Vec<(String, u32)> {
        let pid = |id: &str, slot| {
            let procs = File::from(self.open_in(id, slot, "cgroup.procs", OFlags::RDONLY).ok()?);
            std::io::read_to_string(procs).ok()?.lines().next()?.parse().ok()
        };
        self.slots
            .iter()
            .filter_map(|(slot, entry)| Some((entry.id.clone(), pid(&entry.id, *slot)?)))
            .collect()
    }

    /// Readable when `sweep` has work to do.
    pub fn changes(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }

    pub fn sweep(&mut self) -> Result<()> {
        let mut events = Vec::with_capacity(64);
        epoll::wait(&self.changes, rustix::buffer::spare_capacity(&mut events), Some(&Default::default()))?;
        for event in events {
            self.remove_if_empty(event.data.u64().try_into()?);
        }
        Ok(())
    }

    pub fn remove_if_empty(&mut self, slot: u32) {
        let Some(entry) = self.slots.get(&slot) else { return };
        // The read also clears the event. It fails if somebody else removed the cgroup.
        let mut text = [0; 11];
        if pread(&entry.events, &mut text, 0).is_ok() && &text != b"populated 0" {
            return;
        }
        if let Err(error) = unlinkat(&self.root, format!("{}.{slot}", entry.id), AtFlags::REMOVEDIR) {
            eprintln!("cannot remove the cgroup of worker {}: {error}", entry.id);
        }
        // Closing alone would not do while a new worker still holds its copy of the descriptor.
        let _ = epoll::delete(&self.changes, &entry.events);
        self.slots.remove(&slot);
    }
}
