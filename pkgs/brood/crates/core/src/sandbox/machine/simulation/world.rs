//! What outlives a daemon: one sandbox's records, its saved files and its worker.

use crate::clock::Now;
use crate::sandbox::machine::{Found, FoundWorker};
use crate::sandbox::model::Sandbox;
use crate::sandbox::stored::{from_record, to_record};
use crate::state::checkpoints::Checkpoint;
use crate::state::record::Record;
use crate::vm::Ending;
use brood_api::EndCause;
use std::collections::BTreeMap;

/// Stands for all of a guest's memory and disk. It goes up with each write.
pub type Data = u64;

pub struct Worker {
    pub pid: u32,
    pub data: Data,
    /// Whether its guest stands still.
    pub is_held: bool,
    pub ending: Option<Ending>,
}

/// A record goes through JSON, so that the simulation also finds what that loses.
#[derive(Clone)]
pub struct Stored(Record);

impl Stored {
    pub fn of(sandbox: &Sandbox) -> Self {
        Self(Record::decode(to_record(sandbox).encode().as_bytes()).unwrap())
    }

    pub fn read(&self, now: Now) -> Sandbox {
        from_record(&self.0, now)
    }
}

#[derive(Default)]
pub struct World {
    /// As it is on disk.
    pub row: Option<Stored>,
    pub lease_file: Option<Stored>,
    pub entry: Option<Stored>,
    /// By name.
    pub files: BTreeMap<String, Data>,
    /// By id.
    pub checkpoints: BTreeMap<String, (Checkpoint, Data)>,
    /// It stays after its end, as its end record does.
    pub worker: Option<Worker>,
    /// The data of the guest that last ran.
    pub latest_data: Data,
    pub last_pid: u32,
}

impl World {
    pub fn living_worker(&mut self) -> Option<&mut Worker> {
        self.worker.as_mut().filter(|worker| worker.ending.is_none())
    }

    pub fn start_worker(&mut self, data: Data, is_held: bool) -> u32 {
        assert!(self.worker.is_none(), "two workers have one id");
        self.last_pid += 1;
        self.worker = Some(Worker { pid: self.last_pid, data, is_held, ending: None });
        self.last_pid
    }

    pub fn end_worker(&mut self, cause: EndCause) {
        if let Some(worker) = self.living_worker() {
            worker.ending = Some(Ending::new(cause, cause));
        }
    }

    /// Returns the data of the files with this name, which may be those of a checkpoint that has no entry yet.
    pub fn data_of(&self, files: &str) -> Option<Data> {
        let of_checkpoint = || Some(self.checkpoints.get(files.rsplit_once('-')?.1)?.1);
        self.files.get(files).copied().or_else(of_checkpoint)
    }

    pub fn keep_entry(&mut self, paused: &Sandbox) {
        let files = &paused.pause().expect("an entry is of a paused sandbox").files;
        self.files.insert(files.clone(), self.data_of(files).expect("the files of its entry are gone"));
        self.entry = Some(Stored::of(paused));
    }

    pub fn forget_entry(&mut self) {
        self.entry = None;
        self.checkpoints.clear();
    }

    pub fn delete_checkpoints(&mut self, ids: &[String]) {
        self.checkpoints.retain(|id, _| !ids.contains(id));
    }

    /// Kills the worker, and removes its files.
    pub fn discard_worker(&mut self) {
        self.worker = None;
        self.lease_file = None;
    }

    /// A program in the guest writes, whether or not a daemon is there.
    pub fn let_guest_write(&mut self) {
        if let Some(worker) = self.living_worker().filter(|worker| !worker.is_held) {
            worker.data += 1;
            self.latest_data = worker.data;
        }
    }

    /// Does what recovery does before it hands a sandbox to its machine.
    pub fn find_sandbox(&mut self, now: Now) -> Option<Found> {
        let mut found = self.find_records(now)?;
        if let Some(rollback) = &found.sandbox.profile.last_rollback {
            self.delete_checkpoints(&rollback.spent_undo_steps);
        }
        found.add_checkpoints(self.checkpoints.values().map(|(checkpoint, _)| checkpoint.clone()).collect());
        Some(found)
    }

    fn find_records(&mut self, now: Now) -> Option<Found> {
        let has_file_and_row = self.row.is_some() && self.lease_file.is_some();
        let Some(stored) = self.row.as_ref().or(self.lease_file.as_ref()) else {
            self.discard_worker();
            self.forget_entry();
            return None;
        };
        let sandbox = stored.read(now);
        let last_pause = self.entry.as_ref().and_then(|entry| entry.read(now).pause().cloned());
        if !sandbox.is_running() {
            self.discard_worker();
            return Some(Found { sandbox, last_pause, worker: FoundWorker::NotNeeded });
        }
        let worker = match &self.worker {
            Some(Worker { ending: Some(ending), .. }) => FoundWorker::Ended(ending.clone()),
            Some(Worker { pid, .. }) => FoundWorker::Alive { pid: *pid, has_file_and_row },
            None => FoundWorker::Ended(Ending::new(EndCause::HostRestarted, "the host restarted")),
        };
        let sandbox = self.lease_file.as_ref().map_or(sandbox, |lease| lease.read(now));
        Some(Found { sandbox, last_pause, worker })
    }
}
