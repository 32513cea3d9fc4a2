//! A connection on TCP, and the keys that its requests have shown.

use super::failure::Answer;
use axum::http::Version;
use brood_core::host::keys::{ActiveKey, MAX_CONNECTIONS};
use brood_core::refuse;
use brood_core::support::lock;
use futures_util::future::select_all;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use tokio::sync::{OwnedSemaphorePermit, watch};

/// A connection, as its requests know it.
pub struct Visitor {
    pub door: Door,
    /// The keys that its open requests may be using.
    keys: watch::Sender<Vec<Arc<ActiveKey>>>,
    /// Its place among the connections of each of those keys.
    places: Mutex<Vec<OwnedSemaphorePermit>>,
    is_trusted: AtomicBool,
}

/// The kind of socket that a connection came in on.
#[derive(Clone, Copy, PartialEq)]
pub enum Door {
    Plain,
    Tls,
    /// The connection is from a gateway or another host.
    Fleet,
}

impl Visitor {
    pub fn new(door: Door) -> Self {
        Self {
            door,
            keys: watch::Sender::default(),
            places: Mutex::default(),
            is_trusted: AtomicBool::new(false),
        }
    }

    /// Counts the connection against the key, and makes it end with the key.
    pub fn note(&self, key: &Arc<ActiveKey>, version: Version) -> Answer<()> {
        // On HTTP/1 the earlier requests are over, so only this one's key still counts.
        let may_have_other_requests = version == Version::HTTP_2;
        let mut places = lock(&self.places);
        places.retain(|place| may_have_other_requests && !Arc::ptr_eq(place.semaphore(), &key.connections));
        let Ok(place) = key.connections.clone().try_acquire_owned() else {
            self.is_trusted.store(false, Relaxed);
            refuse!(OverQuota, "the key has its limit of {MAX_CONNECTIONS} connections");
        };
        places.push(place);
        self.keys.send_modify(|keys| {
            keys.retain(|other| may_have_other_requests && !Arc::ptr_eq(&other.revoked, &key.revoked));
            keys.push(key.clone());
        });
        Ok(())
    }

    pub fn has_key(&self) -> bool {
        !self.keys.borrow().is_empty()
    }

    /// Records that a request has shown an API key or a sandbox's access token. A visitor to a public port shows
    /// neither, although its connection counts against the sandbox's key.
    pub fn trust(&self) {
        self.is_trusted.store(true, Relaxed);
    }

    pub fn is_trusted(&self) -> bool {
        self.is_trusted.load(Relaxed)
    }

    /// Waits until one of the connection's keys is revoked.
    pub async fn revoked(&self) {
        let mut changes = self.keys.subscribe();
        loop {
            let keys = changes.borrow_and_update().clone();
            let any = async { select_all(keys.iter().map(|key| Box::pin(key.revoked.wait()))).await.1 };
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                _ = any, if !keys.is_empty() => return,
            }
        }
    }
}
