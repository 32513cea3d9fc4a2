//! Telling all tasks that the daemon is about to stop.

use std::sync::Arc;
use std::time::Duration;
use tokio::sync::SetOnce;
use tokio::time::{Instant, sleep_until};

/// How long requests in progress get to finish in this daemon.
pub const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Stopping(Arc<SetOnce<Instant>>);

impl Stopping {
    pub fn begin(&self) {
        let _ = self.0.set(Instant::now());
    }

    pub fn has_begun(&self) -> bool {
        self.0.initialized()
    }

    pub async fn begun(&self) {
        self.0.wait().await;
    }

    pub async fn grace_is_over(&self) {
        sleep_until(*self.0.wait().await + GRACE).await;
    }
}
