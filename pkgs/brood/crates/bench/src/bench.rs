//! What every part of the benchmark measures with.

use crate::brood::Brood;
use crate::peer::Peer;
use anyhow::Result;

pub struct Bench {
    pub brood: Brood,
    pub peer: Option<Peer>,
    pub samples: usize,
}

impl Bench {
    pub fn few_samples(&self) -> usize {
        self.samples.div_ceil(6)
    }

    /// Measures the peer, if there is one.
    pub fn of_peer<T>(&self, measure: impl FnOnce(&Peer) -> Result<T>) -> Result<Option<T>> {
        self.peer.as_ref().map(measure).transpose()
    }
}
