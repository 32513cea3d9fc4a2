//! The workers' cgroups, named `ID.SLOT`, where the slot gives the worker's uid.
//!
//! They are the zygote's only state. A cgroup stays until its worker is gone, so a restarted zygote
//! learns from their names which workers live and which uids are taken.

use anyhow::{Context, Result, ensure};
use brood_wire::zygote::{MAX_WORKERS, Shape, is_worker_id};
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{AtFlags, Dir, Mode, OFlags, mkdirat, openat, unlinkat};
use rustix::io::pread;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// In a range that neither systemd nor the usual subordinate ids use.
const FIRST_UID: u32 = 1_900_000_000;

/// What a worker holds for commands when the most that it allows all have their histories full, and it is being saved.
const BUFFERS_MIB: u64 = 256;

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
        std::fs::write(format!("{path}/cgroup.subtree_control"), "+cpu +memory")
            .context("cannot enable the cpu and memory controllers; brood needs cgroup v2 with both")?;
        let mut cgroups =
            Self { root, changes: epoll::create(CreateFlags::CLOEXEC)?, slots: BTreeMap::new() };
        for entry in Dir::read_from(&cgroups.root)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if let Some((id, Ok(slot))) = name.split_once('.').map(|(id, slot)| (id, slot.parse())) {
                cgroups.watch(id, slot)?;
                // A worker of an earlier release may have one. It fails if that worker has just gone.
                let _ = cgroups.set(id, slot, "memory.high", "max");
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

    fn set(&self, id: &str, slot: u32, file: &str, value: &str) -> Result<()> {
        let written = self
            .open_in(id, slot, file, OFlags::WRONLY)
            .and_then(|it| rustix::io::write(it, value.as_bytes()));
        written.map(drop).with_context(|| format!("cannot write the worker's {file}"))
    }

    pub fn limit_cpu(&self, id: &str, millicores: u32) -> Result<()> {
        let slot = self.slot_of(id).context("the worker is gone")?;
        self.set(id, slot, "cpu.max", &format!("{} 100000", u64::from(millicores) * 100))
    }

    pub fn reserve(&mut self, id: &str, shape: Shape) -> Result<Reserved> {
        ensure!(is_worker_id(id), "{id:?} is not a worker id");
        // A resumed sandbox has its old id.
        self.slot_of(id).into_iter().for_each(|slot| self.remove_if_empty(slot));
        ensure!(self.slot_of(id).is_none(), "the worker {id} exists already");
        let slot = (0..MAX_WORKERS).find(|slot| !self.slots.contains_key(slot));
        let slot = slot.with_context(|| format!("this host has its limit of {MAX_WORKERS} workers"))?;
        mkdirat(&self.root, format!("{id}.{slot}"), Mode::from(0o755))
            .context("cannot make the worker's cgroup")?;
        self.watch(id, slot)?;
        // Its disks' page cache counts against it too, and is reclaimed at this limit. There is no `memory.high`:
        // past that, the kernel slows a process down without end if it has nothing to reclaim.
        let most = shape.host_memory_mib() + BUFFERS_MIB;
        let prepare = || {
            self.set(id, slot, "memory.max", &format!("{most}M"))?;
            Ok(Reserved {
                slot,
                uid: FIRST_UID + slot,
                folder: self.open_in(id, slot, ".", OFlags::DIRECTORY)?,
            })
        };
        prepare().inspect_err(|_| self.remove_if_empty(slot))
    }

    pub fn kill(&self, id: &str) -> Result<()> {
        self.slot_of(id).map_or(Ok(()), |slot| self.set(id, slot, "cgroup.kill", "1"))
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
