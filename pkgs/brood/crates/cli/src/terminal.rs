//! Our own terminal: its size, and raw mode, which must not outlast us.

use anyhow::{Context, Result};
use brood_api::TerminalSize;
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// While the terminal is raw, its settings from before.
static ORIGINAL: Mutex<Option<Termios>> = Mutex::new(None);

fn original() -> MutexGuard<'static, Option<Termios>> {
    ORIGINAL.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn size() -> Option<TerminalSize> {
    let mut sizes = [stdin(), stdout(), stderr()].into_iter().filter_map(|fd| tcgetwinsize(fd).ok());
    let size = sizes.find(|size| size.ws_row > 0 && size.ws_col > 0)?;
    Some(TerminalSize { rows: size.ws_row, columns: size.ws_col })
}

/// Until [`restore`], which [`crate::process::exit`] and any panic call. The caller must catch the fatal signals first.
pub fn make_raw() -> Result<()> {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        restore();
        report(panic);
    }));
    let before = tcgetattr(stdin()).context("cannot read the terminal's settings")?;
    let mut raw = before.clone();
    raw.make_raw();
    *original() = Some(before);
    tcsetattr(stdin(), OptionalActions::Now, &raw).context("cannot put the terminal in raw mode")
}

pub fn is_raw() -> bool {
    original().is_some()
}

pub fn restore() {
    // The lock is held throughout, so that no other thread exits before this is done.
    let mut original = original();
    if let Some(settings) = original.take() {
        // It fails only on a terminal that has hung up.
        let _ = tcsetattr(stdin(), OptionalActions::Now, &settings);
    }
}
