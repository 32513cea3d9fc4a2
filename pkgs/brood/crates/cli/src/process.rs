//! The runtime, the exit status, and the one way out of the process.

use crate::{show, terminal};
use anyhow::Result;

/// brood's own failure, as opposed to the command's.
pub const FAILURE: u8 = 125;

pub fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

/// Restores the terminal and ends the process. Any thread may call it.
pub fn exit(outcome: Result<u8>) -> ! {
    terminal::restore();
    std::process::exit(outcome.unwrap_or_else(|error| complain(&error)).into())
}

/// Prints the error, and returns the exit status for it.
fn complain(error: &anyhow::Error) -> u8 {
    // Whoever read our output has left. Exit as a program killed by SIGPIPE does.
    if error.is::<show::ReaderLeft>() {
        return 141;
    }
    show::notice(&format!("{error:#}"));
    FAILURE
}

/// Acts on each name, and returns the exit status. It goes on past a failure, as `rm` does.
pub async fn act_on_each(names: &[String], act: impl AsyncFn(&str) -> Result<()>) -> Result<u8> {
    let mut status = 0;
    for name in names {
        match act(name).await {
            Ok(()) => {}
            Err(error) if error.is::<show::ReaderLeft>() => return Err(error),
            Err(error) => status = complain(&error),
        }
    }
    Ok(status)
}
