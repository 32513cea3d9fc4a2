//! The builds that this daemon knows of, from the request for one until an hour after its end.

use super::archives::Archives;
use super::log::Log;
use super::messages::Phase;
use crate::e2b::envd;
use crate::e2b::messages::templates::{BuildInfo, BuildState, Size};
use brood_api::BuildTemplate;
use brood_core::clock::format_date;
use brood_core::host::keys::Caller;
use brood_core::state::db::BuildRecord;
use brood_core::support::lock;
use brood_core::{Result, refuse};
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};
use tokio::time::{Instant, sleep};

const MAX_BUILDS: usize = 256;
/// A key that has this many builds loses an idle one for each new one.
const MAX_OF_A_KEY: usize = 16;
/// A build waits this long to be started, and its outcome is kept this long.
const MAX_IDLE: Duration = Duration::from_hours(1);

#[derive(Default)]
pub struct Builds {
    by_id: Mutex<BTreeMap<String, Build>>,
    pub(super) archives: Archives,
}

pub struct Build {
    owner: Option<String>,
    /// The host's name for its template, without a tag.
    family: String,
    asked_at: Instant,
    pub record: BuildRecord,
    /// The host's names for the tags that it is to get.
    pub names: Vec<String>,
    size: Size,
    /// The start of the build takes the request away.
    pub request: Option<BuildTemplate>,
    pub log: Log,
}

impl Build {
    pub fn new(caller: &Caller, family: String, names: Vec<String>, size: Size) -> Self {
        let request = BuildTemplate {
            name: names.first().cloned(),
            vcpus: Some(size.vcpus),
            memory_mib: Some(size.memory_mib),
            disk_mib: Some(size.disk_mib),
            ..BuildTemplate::default()
        };
        Self {
            owner: caller.owner(),
            family,
            asked_at: Instant::now(),
            record: BuildRecord::begin(),
            names,
            size,
            request: Some(request),
            log: Log::default(),
        }
    }

    fn is_of(&self, caller: &Caller, template: &str) -> bool {
        self.owner == caller.owner() && self.family == caller.qualify(template)
    }

    fn state(&self) -> BuildState {
        match self.log.phase() {
            _ if self.is_waiting() => BuildState::Waiting,
            Phase::Waiting | Phase::Building => BuildState::Building,
            Phase::Ready => BuildState::Ready,
            Phase::Error { .. } => BuildState::Error,
        }
    }

    fn describe(&self) -> BuildInfo {
        let finished_at = self.log.ended_at().map(|at| format_date(SystemTime::now() - at.elapsed()));
        BuildInfo {
            id: self.record.id.clone(),
            status: self.state(),
            created_at: self.record.started_at.clone(),
            updated_at: finished_at.clone().unwrap_or_else(|| self.record.started_at.clone()),
            finished_at,
            size: self.size.clone(),
            envd_version: envd::VERSION,
            tags: Vec::new(),
            is_for_default: self.names.contains(&self.family),
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.request.is_some()
    }

    /// Returns `None` while the build is under way.
    fn idle_since(&self) -> Option<Instant> {
        if self.is_waiting() { Some(self.asked_at) } else { self.log.ended_at() }
    }
}

impl Builds {
    /// Adds a build, and returns how many there are with it.
    pub fn add(&self, build: Build) -> Result<usize> {
        let mut builds = lock(&self.by_id);
        let of_owner = builds.iter().filter(|(_, other)| other.owner == build.owner);
        if of_owner.clone().count() >= MAX_OF_A_KEY {
            // Ended builds go first. One that was never started goes next, because it may have lost its client.
            let idle = of_owner.filter(|(_, other)| other.idle_since().is_some());
            let oldest = idle.min_by_key(|(_, other)| (other.is_waiting(), other.asked_at));
            let Some(oldest_id) = oldest.map(|(id, _)| id.clone()) else {
                refuse!(OverQuota, "the key has its limit of {MAX_OF_A_KEY} builds under way");
            };
            builds.remove(&oldest_id);
        } else if builds.len() >= MAX_BUILDS {
            refuse!(AtCapacity, "this host keeps track of its limit of {MAX_BUILDS} builds");
        }
        builds.insert(build.record.id.clone(), build);
        Ok(builds.len())
    }

    /// Runs `action` on one of the caller's builds. Another key's build counts as missing.
    pub fn with<T>(
        &self,
        caller: &Caller,
        template: &str,
        id: &str,
        action: impl FnOnce(&mut Build) -> T,
    ) -> Result<T> {
        match lock(&self.by_id).get_mut(id) {
            Some(build) if build.is_of(caller, template) => Ok(action(build)),
            _ => {
                let why = "it is forgotten after an hour, or when the host's daemon restarts";
                refuse!(NotFound, "{template} has no build {id:?}; {why}")
            }
        }
    }

    /// Describes the caller's builds of a template that wait, are under way or have failed.
    pub fn unready(&self, caller: &Caller, template: &str) -> Vec<BuildInfo> {
        let builds = lock(&self.by_id);
        let own = builds.values().filter(|build| build.is_of(caller, template));
        own.filter(|build| build.state() != BuildState::Ready).map(Build::describe).collect()
    }

    /// Makes sure that a template that was removed is not still known by its failed builds.
    pub fn forget_failures(&self, caller: &Caller, template: &str) {
        lock(&self.by_id)
            .retain(|_, build| !build.is_of(caller, template) || build.state() != BuildState::Error);
    }

    pub fn remove(&self, id: &str) {
        lock(&self.by_id).remove(id);
    }

    pub fn forget_key(&self, name: &str) {
        let owner = Some(name.to_owned());
        lock(&self.by_id).retain(|_, build| build.owner != owner);
        self.archives.forget(&owner);
    }

    pub fn has_waiting_build(&self, owner: &Option<String>) -> bool {
        lock(&self.by_id).values().any(|build| build.owner == *owner && build.is_waiting())
    }

    /// Drops a key's archives once none of its builds can still want them.
    pub fn drop_unwanted_archives(&self, owner: &Option<String>) {
        if !self.has_waiting_build(owner) {
            self.archives.forget(owner);
        }
    }

    /// Forgets builds that have been idle for too long. It returns when none is left, so that an idle host has no timer.
    pub async fn expire(&self) {
        let is_stale = |build: &Build| build.idle_since().is_some_and(|since| since.elapsed() > MAX_IDLE);
        while !lock(&self.by_id).is_empty() {
            sleep(Duration::from_mins(1)).await;
            let stale: Vec<_> = lock(&self.by_id).extract_if(.., |_, build| is_stale(build)).collect();
            for (_, build) in stale {
                self.drop_unwanted_archives(&build.owner);
            }
        }
    }
}
