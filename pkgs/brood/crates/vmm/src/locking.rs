//! The one way that the VMM locks a mutex.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic ends the worker, so nobody sees a poisoned mutex.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
