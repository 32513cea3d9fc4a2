//! A connection on TCP, and the keys that its requests have shown.

use super::failure::Answer;
use axum::http::Version;
use brood_core::host::keys::Key;
use brood_core::refuse;
use futures_util::future::select_all;
use std::sync::{Arc, Mutex};
use tokio::sync::{OwnedSemaphorePermit, watch};

/// A connection, as its requests know it.
pub struct Visitor {
    pub door: Door,
    /// Those that its open requests may be using.
    keys: watch::Sender<Vec<Arc<Key>>>,
    /// Its place among the connections of each of those.
    places: Mutex<Vec<OwnedSemaphorePermit>>,
}

/// The kind of socket that a connection came in on.
#[derive(Clone, Copy, PartialEq)]
pub enum Door {
    Plain,
    Tls,
    /// From a gateway or another host.
    Fleet,
}

impl Visitor {
    pub fn new(door: Door) -> Self {
        Self { door, keys: watch::Sender::default(), places: Mutex::default() }
    }

    /// Counts the connection against the key, and makes it end with the key.
    pub fn note(&self, key: &Arc<Key>, version: Version) -> Answer<()> {
        let mut places = brood_core::support::lock(&self.places);
        places
            .retain(|place| version == Version::HTTP_2 && !Arc::ptr_eq(place.semaphore(), &key.connections));
        let Ok(place) = key.connections.clone().try_acquire_owned() else {
            refuse!(
                OverQuota,
                "the key has its limit of {} connections",
                brood_core::host::keys::MAX_CONNECTIONS
            );
        };
        places.push(place);
        self.keys.send_modify(|keys| {
            keys.retain(|other| version == Version::HTTP_2 && !Arc::ptr_eq(&other.revoked, &key.revoked));
            keys.push(key.clone());
        });
        Ok(())
    }

    pub fn has_key(&self) -> bool {
        !self.keys.borrow().is_empty()
    }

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
