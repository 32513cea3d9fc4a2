//! Pausing sandboxes at their timeouts. A sandbox that ends at its timeout is its worker's business.

use super::pause::Pauser;
use crate::daemon::Daemon;
use crate::label::{Record, monotonic_now};
use std::sync::Arc;
use std::time::Duration;

/// A sandbox that could not be paused runs on for this long before the next try.
const RETRY: Duration = Duration::from_mins(1);
/// Between looks at a sandbox that is late, because it is in use or is being changed.
const INTERVAL: Duration = Duration::from_secs(1);

impl Daemon {
    pub async fn pause_at_timeouts(self: Arc<Self>) {
        loop {
            let mut sleep = Duration::MAX;
            for (id, time_left) in self.sandboxes.times_to_pause() {
                sleep = sleep.min(time_left.filter(|time| !time.is_zero()).unwrap_or(INTERVAL));
                let is_due = time_left == Some(Duration::ZERO);
                if is_due && !self.sandboxes.is_changing(&id) && !self.stopping.has_begun() {
                    let turn = self.sandboxes.turn(&id);
                    let daemon = self.clone();
                    tokio::spawn(async move {
                        let _turn = turn.await;
                        daemon.pause_if_due(id).await;
                    });
                }
            }
            let _ = tokio::time::timeout(sleep, self.sandboxes.rescheduled.notified()).await;
        }
    }

    async fn pause_if_due(&self, id: String) {
        if self.sandboxes.time_to_pause(&id) == Some(Duration::ZERO)
            && let Err(error) = self.pause_in_turn(&id, Pauser::Owner).await
            && self.sandboxes.line(&id).is_ok()
        {
            let warning = format!("it could not be paused at its timeout: {error:#}");
            tracing::warn!(id, "{id} runs on, because {warning}");
            let postpone = |record: &mut Record| {
                record.sandbox.warning = Some(warning);
                record.sandbox.expires_at = Some(crate::timestamp(RETRY));
                record.deadline = Some(monotonic_now() + RETRY);
            };
            let _ = self.sandboxes.update(&id, postpone).await;
        }
    }
}
