//! Whether a host takes new work: it warms up after a boot, is then ready, and can be drained.
//!
//! The database has the boots in which it was last warm and last drained. So both outlast a daemon, and neither a reboot.

use super::capacity::Capacity;
use crate::error::Result;
use crate::state::db::{Db, Mark};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct Service {
    db: Db,
    capacity: Arc<Capacity>,
    boot_id: String,
    is_warm: AtomicBool,
    /// Held while sandboxes are paused for a drain, or resumed after one.
    pub drain_lock: tokio::sync::Mutex<()>,
}

impl Service {
    pub async fn load(db: Db, capacity: Arc<Capacity>, boot_id: String) -> Result<Self> {
        capacity.set_draining(db.mark(Mark::Drained).await?.as_ref() == Some(&boot_id));
        let is_warm = db.mark(Mark::Warm).await?.as_ref() == Some(&boot_id);
        Ok(Self { db, capacity, boot_id, is_warm: is_warm.into(), drain_lock: Default::default() })
    }

    pub fn is_warm(&self) -> bool {
        self.is_warm.load(Relaxed)
    }

    pub async fn set_warm(&self) {
        self.is_warm.store(true, Relaxed);
        self.remember(Mark::Warm, true).await;
    }

    pub async fn set_draining(&self, is_draining: bool) {
        self.capacity.set_draining(is_draining);
        self.remember(Mark::Drained, is_draining).await;
    }

    /// A full disk is no reason to refuse a drain.
    async fn remember(&self, mark: Mark, is_set: bool) {
        if let Err(error) = self.db.set_mark(mark, is_set.then(|| self.boot_id.clone())).await {
            tracing::warn!("the next daemon may not know the host's state: {error}");
        }
    }
}
