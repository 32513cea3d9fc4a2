//! A sandbox as the core thinks of it: what it always has, and what it has only in one state.

use crate::clock::{Now, format_date};
use crate::error::{Error, Result};
use crate::state::checkpoints::{Checkpoint, Checkpoints};
use crate::state::ingress::Ingress;
use crate::state::record::{IdempotencyKey, Purpose, Retention, Rollback};
use brood_api::lenient::Unknown;
use brood_api::{
    EndCause, Env, ErrorCode, Limits, Mount, Network, OnTimeout, PrivateNetwork, PublishedPort, SandboxState,
    Source, Timings,
};
use brood_wire::zygote::Shape;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

/// A sandbox at one moment. It is cheap to copy.
#[derive(Clone, Debug)]
pub struct Sandbox {
    pub profile: Arc<Profile>,
    pub status: Status,
}

/// What a sandbox has in every state.
#[derive(Clone, Debug)]
pub struct Profile {
    pub id: String,
    pub template: String,
    /// The name of the API key that it belongs to.
    pub owner: Option<String>,
    /// The sandbox that it is a fork of.
    pub parent: Option<String>,
    pub purpose: Purpose,
    pub idempotency_key: Option<IdempotencyKey>,
    pub created_at: String,
    /// The rung that it came from.
    pub source: Source,
    pub timings: Timings,
    pub metadata: Env,
    /// The name of its root disk.
    pub image_id: String,
    pub shape: Shape,
    pub disk_mib: u32,
    pub limits: Limits,
    pub volumes: Vec<Mount>,
    pub network: Network,
    pub private_network: Option<PrivateNetwork>,
    pub ports: Vec<PublishedPort>,
    /// Says which of its ports this daemon could not open. It is not stored, since each daemon tries anew.
    pub closed_ports: Option<String>,
    /// Whether its previews need no token.
    pub is_public: bool,
    /// Only a sandbox that an E2B client made has one.
    pub ingress: Option<Ingress>,
    /// The last timeout that it was given, which a resume starts anew.
    pub timeout_ms: Option<u64>,
    pub on_timeout: OnTimeout,
    /// Whether a pause at its timeout keeps only its disk.
    pub pause_disk_only: bool,
    pub retention: Option<Retention>,
    /// Whether work in the guest resumes it.
    pub wakes_on_use: bool,
    /// Whether it takes an undo step before each change that its owner asks for.
    pub is_undoable: bool,
    /// Their own folders say which there are, and no record does.
    pub checkpoints: Checkpoints,
    pub last_rollback: Option<Rollback>,
    /// No command may get a lower number. It is noted only while the sandbox has checkpoints.
    pub next_command: Option<u64>,
    /// The features of a later release without which it must not run.
    pub requires: Vec<String>,
    /// What a later release has added to its record.
    pub unknown: Unknown,
}

/// The states that clients see, and that are stored.
#[derive(Clone, Debug)]
pub enum Status {
    Running(Running),
    Paused(Paused),
    Ended(Ended),
}

#[derive(Clone, Debug)]
pub struct Running {
    pub worker_pid: u32,
    pub address: Option<String>,
    pub deadline: Option<Deadline>,
    /// What it goes back to if it crashes: its last pause, checkpoint or rollback.
    pub last_pause: Option<Pause>,
    /// Says why it booted cold, or why it was not paused at its timeout.
    pub warning: Option<String>,
    /// Says why its writes wait. It is not stored, since each daemon measures the disk anew.
    pub writes_wait: Option<String>,
}

/// When a timeout passes.
#[derive(Clone, Debug)]
pub struct Deadline {
    /// This one is enforced, so that a change of the date does not move it.
    pub monotonic: Duration,
    /// This one is shown.
    pub date: String,
}

/// The files that one pause wrote.
#[derive(Clone, Debug, PartialEq)]
pub struct Pause {
    /// The name of their folder in `saved/`.
    pub files: String,
    pub paused_at: String,
    /// Whether they lack the memory, so that a resume boots. The files say this, and no record does.
    pub is_disk_only: bool,
}

#[derive(Clone, Debug)]
pub struct Paused {
    pub pause: Pause,
    pub by: PausedBy,
    /// Says what crashed, or why it was not resumed after a drain.
    pub warning: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PausedBy {
    /// Its owner asked, or set a timeout that pauses it.
    Owner,
    /// It is resumed when the host takes work again.
    Drain,
    /// It ran on after this pause and then crashed, so its files are not the latest that its owner saw.
    Crash,
}

#[derive(Clone, Debug)]
pub struct Ended {
    pub ended_at: String,
    pub cause: EndCause,
    pub reason: String,
    /// When its timeout passed, or would have.
    pub expires_at: Option<String>,
    /// It is missing only until the worker has handed over the console.
    pub console_tail: Option<String>,
    pub warning: Option<String>,
}

impl Profile {
    pub fn writes_to_volumes(&self) -> bool {
        self.volumes.iter().any(|mount| !mount.read_only)
    }

    /// What its saved files count for in a quota.
    pub fn storage_mib(&self) -> u64 {
        u64::from(self.shape.memory_mib) + u64::from(self.disk_mib)
    }

    /// Says what wrote the files, for people.
    fn origin_of(&self, pause: &Pause) -> &'static str {
        if self.checkpoints.iter().any(|checkpoint| checkpoint.saved_name(&self.id) == pause.files) {
            "checkpoint"
        } else if self.last_rollback.as_ref().is_some_and(|rollback| rollback.files == pause.files) {
            "rollback"
        } else {
            "pause"
        }
    }

    /// The deadline that its timeout gives it, counting from `now`.
    pub fn deadline_from(&self, now: Now) -> Option<Deadline> {
        self.timeout_ms.map(|ms| Deadline::after(Duration::from_millis(ms), now))
    }

    /// The timeout that its worker enforces. Only the daemon can pause a sandbox.
    pub fn worker_timeout(&self) -> Option<Duration> {
        self.timeout_ms.filter(|_| self.on_timeout == OnTimeout::End).map(Duration::from_millis)
    }
}

impl Deadline {
    pub fn after(timeout: Duration, now: Now) -> Self {
        Self { monotonic: now.monotonic + timeout, date: now.timestamp(timeout) }
    }
}

impl Running {
    pub fn new(worker_pid: u32, address: Option<String>, deadline: Option<Deadline>) -> Self {
        Self { worker_pid, address, deadline, last_pause: None, warning: None, writes_wait: None }
    }
}

impl Pause {
    pub fn of_checkpoint(checkpoint: &Checkpoint, sandbox_id: &str) -> Self {
        let files = checkpoint.saved_name(sandbox_id);
        Self { files, paused_at: checkpoint.created_at.clone(), is_disk_only: false }
    }
}

impl Paused {
    pub fn after_crash(pause: Pause, profile: &Profile, why: &str) -> Self {
        let what = profile.origin_of(&pause);
        let warning = format!("it is back at its {what} of {}, because {why}", pause.paused_at);
        Self { pause, by: PausedBy::Crash, warning: Some(warning) }
    }

    /// When its retention passes. That does not run for a sandbox whose owner may not know that it is paused.
    pub fn kept_until(&self, profile: &Profile) -> Option<SystemTime> {
        let Retention { seconds, not_before } = profile.retention.filter(|_| self.by == PausedBy::Owner)?;
        let paused_at = humantime::parse_rfc3339(&self.pause.paused_at).ok()?;
        let not_before = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(not_before))?;
        paused_at.max(not_before).checked_add(Duration::from_secs(seconds))
    }

    /// Refuses to have files used as the sandbox's latest state when it has run on since they were written.
    pub fn check_uninterrupted(&self, id: &str) -> Result<()> {
        if self.by != PausedBy::Crash {
            return Ok(());
        }
        let why = self.warning.as_deref().unwrap_or("it has crashed");
        let message =
            format!("the sandbox {id} was interrupted: {why}; `brood resume {id}` resumes it from there");
        Err(Error::new(ErrorCode::Paused, message))
    }

    /// The error for a request that needs the guest.
    pub fn refusal(&self, id: &str) -> Error {
        let message = format!("the sandbox {id} is paused; `brood resume {id}` resumes it");
        self.check_uninterrupted(id).err().unwrap_or_else(|| Error::new(ErrorCode::Paused, message))
    }
}

impl Ended {
    /// The error for a request that needs the guest.
    pub fn refusal(&self, id: &str) -> Error {
        Error::new(ErrorCode::GuestFailed, format!("the sandbox {id} has ended: {}", self.reason))
    }
}

impl Sandbox {
    pub fn id(&self) -> &str {
        &self.profile.id
    }

    pub fn owner(&self) -> Option<&str> {
        self.profile.owner.as_deref()
    }

    pub fn state(&self) -> SandboxState {
        match &self.status {
            Status::Running(_) => SandboxState::Running,
            Status::Paused(_) => SandboxState::Paused,
            Status::Ended(ended) if ended.cause == EndCause::HostRestarted => SandboxState::Lost,
            Status::Ended(_) => SandboxState::Ended,
        }
    }

    /// Whether it runs or is paused.
    pub fn is_alive(&self) -> bool {
        !matches!(self.status, Status::Ended(_))
    }

    pub fn is_running(&self) -> bool {
        matches!(self.status, Status::Running(_))
    }

    /// Fails unless it runs, and says what it does instead.
    pub fn running(&self) -> Result<&Running> {
        match &self.status {
            Status::Running(running) => Ok(running),
            Status::Paused(paused) => Err(paused.refusal(self.id())),
            Status::Ended(ended) => Err(ended.refusal(self.id())),
        }
    }

    /// Fails if it has ended, and says why.
    pub fn check_alive(&self) -> Result<()> {
        match &self.status {
            Status::Ended(ended) => Err(ended.refusal(self.id())),
            _ => Ok(()),
        }
    }

    /// `None` unless it is paused.
    pub fn paused_by(&self) -> Option<PausedBy> {
        match &self.status {
            Status::Paused(paused) => Some(paused.by),
            _ => None,
        }
    }

    /// The pause whose files it needs: the one that it is in, or the one that it would go back to.
    pub fn pause(&self) -> Option<&Pause> {
        match &self.status {
            Status::Running(running) => running.last_pause.as_ref(),
            Status::Paused(paused) => Some(&paused.pause),
            Status::Ended(_) => None,
        }
    }

    /// Returns the time for a new checkpoint, or for a pause beside checkpoints. Their times decide which a crash goes
    /// back to, so each is later than all before it, even if the date has gone back.
    pub fn time_of_next_save(&self, now: Now) -> String {
        let of_checkpoint = self.profile.checkpoints.last().map(|checkpoint| &checkpoint.created_at);
        let earlier = of_checkpoint.into_iter().chain(self.pause().map(|pause| &pause.paused_at));
        let earlier = earlier.filter_map(|time| humantime::parse_rfc3339(time).ok());
        format_date(earlier.map(|time| time + Duration::from_millis(1)).fold(now.date, SystemTime::max))
    }

    /// How long a running sandbox has until its timeout passes.
    pub fn time_left(&self, now: Now) -> Option<Duration> {
        let Status::Running(running) = &self.status else { return None };
        Some(running.deadline.as_ref()?.monotonic.saturating_sub(now.monotonic))
    }

    /// What would be left of it if its VM and the database were both lost. Its entry in `kept/` says this.
    pub fn as_last_paused(&self) -> Option<Self> {
        let paused = match &self.status {
            Status::Running(running) => {
                Paused::after_crash(running.last_pause.clone()?, &self.profile, "its VM is lost")
            }
            Status::Paused(paused) => paused.clone(),
            Status::Ended(_) => return None,
        };
        Some(Self { profile: self.profile.clone(), status: Status::Paused(paused) })
    }
}

/// The error for a sandbox that does not exist, or that is another key's.
pub fn unknown(id: &str) -> Error {
    Error::new(ErrorCode::NotFound, format!("there is no sandbox {id:?}; `brood ls -a` lists them"))
}
