//! What every part of the benchmark measures with.

use crate::brood::Brood;
use crate::options::Options;
use crate::peer::{Firecracker, Peer, Vm};
use crate::report::Figure;
use anyhow::{Result, ensure};
use std::cell::OnceCell;
use std::sync::Arc;

pub struct Bench {
    pub options: Options,
    /// With the template that the options name.
    pub brood: Brood,
    pub shared: SharedFigures,
    firecracker: Option<Arc<Firecracker>>,
    peer: Lazy<Option<Arc<Peer>>>,
}

/// Several rows show each of these. The first one measures it.
#[derive(Default)]
pub struct SharedFigures {
    pub hot: Lazy<Figure>,
    pub fork: Lazy<Figure>,
    pub peer_spawn_and_restore: Lazy<Option<Figure>>,
    pub peer_fork: Lazy<Option<Figure>>,
    pub peer_burst: Lazy<Option<Figure>>,
}

/// A value that is made when it is first needed.
pub struct Lazy<T>(OnceCell<T>);

impl<T> Default for Lazy<T> {
    fn default() -> Self {
        Self(OnceCell::new())
    }
}

impl<T: Clone> Lazy<T> {
    pub fn get_or_make(&self, make: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(value) = self.0.get() {
            return Ok(value.clone());
        }
        let value = make()?;
        Ok(self.0.get_or_init(|| value).clone())
    }
}

impl Bench {
    pub fn new(options: Options) -> Result<Self> {
        let brood = Brood::new(&options.template)?;
        let template = &brood.template;
        ensure!(template.startup.is_none() && !template.saved, "the template has processes of its own");
        let firecracker = match &options.firecracker {
            Some(binary) => Some(Arc::new(Firecracker::new(binary, &brood)?)),
            None => None,
        };
        Ok(Self { options, brood, shared: SharedFigures::default(), firecracker, peer: Lazy::default() })
    }

    pub fn samples(&self) -> usize {
        self.options.samples.into()
    }

    /// For what takes a second or so each time.
    pub fn few_samples(&self) -> usize {
        self.samples().div_ceil(20)
    }

    /// Measures the peer, if there is one.
    pub fn of_peer<T>(&self, measure: impl FnOnce(&Peer) -> Result<T>) -> Result<Option<T>> {
        // brood's members would be probed meanwhile, at the peer's cost.
        self.brood.resize(0, 0)?;
        let peer = self.peer.get_or_make(|| Ok(self.peer_like(&self.brood, |_| Ok(()))?.map(Arc::new)))?;
        peer.as_deref().map(measure).transpose()
    }

    /// A peer for any template, if there is a Firecracker. `prepare` has its guest just before the snapshot.
    pub fn peer_like(&self, brood: &Brood, prepare: fn(&mut Vm) -> Result<()>) -> Result<Option<Peer>> {
        self.firecracker.clone().map(|firecracker| Peer::new(firecracker, brood, prepare)).transpose()
    }
}
