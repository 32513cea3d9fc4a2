//! Small helpers for tasks, locks and descriptors.

use crate::error::{Context, Result};
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use tokio::io::{Interest, unix::AsyncFd};
use tokio::sync::OwnedMutexGuard;

/// A task that panics leaves our maps whole, so the others carry on.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` where it may block.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Runs `work` as a task of its own, so that a client that hangs up cannot leave it half-done.
pub async fn to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await?
}

/// Holds on to something whose destructor must not run. The daemon exits without dropping its runtime's tasks. A test
/// does drop them, and so gets back the state folder and the database, which a leak would keep locked.
pub fn keep_until_exit(value: impl Send + 'static) {
    tokio::spawn(async move {
        let _kept = value;
        std::future::pending::<()>().await;
    });
}

/// Lower-case hex digits from the kernel's generator.
pub fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        .expect("a few bytes never fail");
    hex::encode(bytes)
}

/// Lets tokio wait until `fd` is readable.
pub fn watch_readable(fd: OwnedFd) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as its owner has it.
    Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
}

/// A lock for each name, which exists only while somebody holds it or waits for it.
#[derive(Default)]
pub struct NamedLocks(Mutex<HashMap<String, Weak<tokio::sync::Mutex<()>>>>);

impl NamedLocks {
    pub fn lock(&self, name: &str) -> impl Future<Output = OwnedMutexGuard<()>> + use<> {
        let mut locks = lock(&self.0);
        locks.retain(|_, named| named.strong_count() > 0);
        let named = locks.get(name).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(name.into(), Arc::downgrade(&named));
        named.lock_owned()
    }
}

/// Reads a field of one of the kernel's files, such as `meminfo`.
pub fn kibibytes(file: &str, field: &str) -> Result<u64> {
    let value = file.split_whitespace().skip_while(|word| *word != field).nth(1);
    Ok(value.with_context(|| format!("the kernel does not give {field}"))?.parse()?)
}
