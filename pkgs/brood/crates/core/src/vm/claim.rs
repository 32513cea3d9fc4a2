//! A worker's files, and the promise that the worker goes with them.
//!
//! Each has `ID.sock` and `ID.end` in the workers' folder, `ID.lease` once a client may know of it, and on NixOS a GC
//! root for the release that it runs.

use super::ending::Ending;
use super::platform::Platform;
use brood_api::EndCause;
use brood_api::limits::MAX_CONSOLE_KIB;
use brood_config::Config;
use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;

/// A reason and the longest console fit.
const MAX_END_RECORD: u64 = (MAX_CONSOLE_KIB as u64 + 16) << 10;

/// A claim on a worker, which may be yet to be born. Dropping it kills the worker and removes its
/// files, so that no failed or cancelled path leaves either behind.
pub struct Claim {
    pub(super) id: String,
    pub(super) socket: PathBuf,
    pub(super) end_record: PathBuf,
    pub(super) lease: PathBuf,
    pub(super) gc_root: PathBuf,
    pub(super) platform: Arc<dyn Platform>,
}

pub(super) fn lease_path(config: &Config, id: &str) -> PathBuf {
    config.workers_dir.join(format!("{id}.lease"))
}

impl Claim {
    pub(super) fn new(id: &str, config: &Config, platform: Arc<dyn Platform>) -> Self {
        Self {
            id: id.into(),
            socket: config.workers_dir.join(format!("{id}.sock")),
            end_record: config.workers_dir.join(format!("{id}.end")),
            lease: lease_path(config, id),
            gc_root: config.gc_roots_dir.join(id),
            platform,
        }
    }

    /// Says why the worker ended, once it has.
    pub fn ending(&self) -> Ending {
        let mut bytes = Vec::new();
        let read =
            File::open(&self.end_record).and_then(|file| file.take(MAX_END_RECORD).read_to_end(&mut bytes));
        if read.is_err() {
            // Only a restart of the host takes the file away.
            return Ending::new(EndCause::HostRestarted, "the host restarted");
        }
        Ending::from_record(&bytes)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.platform.kill(&self.id);
        for path in [&self.lease, &self.socket, &self.end_record, &self.gc_root] {
            let _ = fs::remove_file(path);
        }
    }
}
