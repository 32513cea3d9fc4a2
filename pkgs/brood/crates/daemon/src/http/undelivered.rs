//! Keeping a command alive until its answer is out.

use brood_core::support::lock;
use std::sync::{Arc, Mutex};

/// An extension of an answer. What it holds is dropped when the connection ends, but left to the next
/// daemon if this one stops before the answer is out.
#[derive(Clone, Default)]
pub struct Undelivered(Arc<Mutex<Option<Box<dyn Send>>>>);

impl Undelivered {
    pub fn hold(&self, what: impl Send + 'static) {
        *lock(&self.0) = Some(Box::new(what));
    }
}
