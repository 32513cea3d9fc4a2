//! Deciding that a paused sandbox's retention has passed. The date can be wrong, so one reading of it is never enough.

use super::messages::Announcement;
use super::transition::Transition;
use crate::sandbox::model::{Pause, Paused, Profile};
use crate::state::record::Retention;
use std::time::{Duration, SystemTime};

/// A paused sandbox looks at the date this often. The first look comes this long after the host's boot, so that a
/// clock that was wrong then has been set.
const LOOK_INTERVAL: Duration = Duration::from_hours(1);
/// How long the date must say that a retention has passed, if this daemon did not see that begin.
const GRACE: Duration = Duration::from_hours(1);

/// All its times are on the monotonic clock.
#[derive(Debug)]
pub struct RetentionWatch {
    /// The pause and the retention that it last saw. A change to either starts the time anew.
    seen: Option<(Pause, Retention)>,
    /// When the retention passes, if this daemon saw it begin.
    passes_at: Option<Duration>,
    /// When the date began to say that it has passed.
    overdue_since: Option<Duration>,
    next_look: Duration,
}

impl RetentionWatch {
    pub fn new(paused: Option<&Paused>, profile: &Profile) -> Self {
        let seen = paused.and_then(|paused| in_force(paused, profile));
        Self { seen, passes_at: None, overdue_since: None, next_look: LOOK_INTERVAL }
    }

    pub fn follow(&mut self, paused: &Paused, profile: &Profile, now: Duration) {
        let current = in_force(paused, profile);
        if current != self.seen {
            let length = current.as_ref().map(|(_, retention)| Duration::from_secs(retention.seconds));
            self.passes_at = length.map(|length| now.saturating_add(length));
            self.overdue_since = None;
            self.seen = current;
        }
    }

    pub fn next_look(&self) -> Duration {
        self.next_look
    }

    /// Says whether both clocks agree that the retention has passed.
    pub fn look(&mut self, transition: &mut Transition, kept_until: SystemTime) -> bool {
        let now = transition.now;
        let left_by_date = kept_until.duration_since(now.date).unwrap_or_default();
        let left = if left_by_date.is_zero() {
            let due = self.passes_at.unwrap_or_else(|| self.end_of_grace(transition));
            due.saturating_sub(now.monotonic)
        } else {
            self.overdue_since = None;
            left_by_date
        };
        self.next_look = now.monotonic + left.min(LOOK_INTERVAL);
        left.is_zero()
    }

    fn end_of_grace(&mut self, transition: &mut Transition) -> Duration {
        if self.overdue_since.is_none() {
            let id = transition.id();
            let warning =
                format!("{id} is removed in an hour, since its retention has passed by the host's date");
            transition.announce(Announcement::Warning(warning));
        }
        *self.overdue_since.get_or_insert(transition.now.monotonic) + GRACE
    }
}

fn in_force(paused: &Paused, profile: &Profile) -> Option<(Pause, Retention)> {
    paused.kept_until(profile)?;
    Some((paused.pause.clone(), profile.retention?))
}
