//! What the machine's tests start from.

use crate::clock::Now;
use crate::sandbox::model::{Profile, Running, Sandbox, Status};
use crate::sandbox::stored::profile_of;
use crate::state::record::Record;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub fn at(seconds: u64) -> Now {
    let monotonic = Duration::from_secs(seconds);
    Now { monotonic, date: SystemTime::UNIX_EPOCH + monotonic }
}

/// A kept sandbox with no volumes, which has just been created at the time 0.
pub fn running(adjust: impl FnOnce(&mut Profile)) -> Sandbox {
    let record = Record::decode(include_bytes!("../../../released/lease.json")).unwrap();
    let mut profile = Profile { volumes: Vec::new(), timeout_ms: None, ..profile_of(&record) };
    adjust(&mut profile);
    let running = Running::new(1, None, profile.deadline_from(at(0)));
    Sandbox { profile: Arc::new(profile), status: Status::Running(running) }
}
