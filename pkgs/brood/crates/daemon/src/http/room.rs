//! The memory that a request holds for its key while it is under way.

use brood_core::host::keys::{ActiveKey, MAX_UNREAD_KIB};
use brood_core::{Result, refuse};
use std::sync::Arc;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// It comes out of the key's room for unread answers, and goes back when this is dropped. With no key there is no limit.
pub struct Room {
    of_key: Option<Arc<Semaphore>>,
    taken: Vec<OwnedSemaphorePermit>,
}

/// Room is taken in steps of this size, and the first is free.
const STEP_KIB: u32 = 64;

impl Room {
    pub fn new(key: Option<Arc<ActiveKey>>) -> Self {
        Self { of_key: key.map(|key| key.unread_room.clone()), taken: Vec::new() }
    }

    /// Grows or shrinks to this many bytes.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        let Some(of_key) = &self.of_key else { return Ok(()) };
        let steps = (bytes >> 10) / STEP_KIB as usize;
        self.taken.truncate(steps);
        while self.taken.len() < steps {
            let Ok(step) = of_key.clone().try_acquire_many_owned(STEP_KIB) else {
                refuse!(
                    OverQuota,
                    "the key's requests and answers hold their limit of {} MiB",
                    MAX_UNREAD_KIB >> 10
                );
            };
            self.taken.push(step);
        }
        Ok(())
    }
}

#[test]
fn requests_share_their_keys_room_and_give_it_back() {
    let of_key = Arc::new(Semaphore::new(1024));
    let room = || Room { of_key: Some(of_key.clone()), taken: Vec::new() };
    let mut first = room();
    first.resize(1 << 20).unwrap();
    assert!(room().resize(100 << 10).is_err());
    room().resize(10 << 10).unwrap();
    first.resize(512 << 10).unwrap();
    room().resize(512 << 10).unwrap();
    drop(first);
    assert_eq!(of_key.available_permits(), 1024);
}
