//! What the adapter keeps in memory. None of it outlives the daemon.

use super::builds::Builds;
use super::envd::{Searches, Watchers};

#[derive(Default)]
pub struct State {
    pub builds: Builds,
    pub(super) watchers: Watchers,
    pub(super) searches: Searches,
}
