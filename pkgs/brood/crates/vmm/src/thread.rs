//! The one way that the VMM starts threads.

use anyhow::{Context, Result};
use std::sync::mpsc;
use std::thread::{Builder, JoinHandle};

/// Returns once the thread is past its start-up, whose system calls a seccomp filter installed
/// afterwards need not allow.
pub fn start(name: String, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let (started, wait) = mpsc::sync_channel(1);
    let handle = Builder::new()
        .name(name.clone())
        .stack_size(256 << 10)
        .spawn(move || {
            let _ = started.send(());
            body();
        })
        .with_context(|| format!("cannot start the thread {name}"))?;
    wait.recv()?;
    Ok(handle)
}
