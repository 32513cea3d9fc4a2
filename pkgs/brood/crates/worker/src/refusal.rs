//! The errors that the daemon can tell apart when a call fails. [`Refusal`] says what each means.

use brood_wire::worker::Refusal;

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct BadSnapshot(pub anyhow::Error);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoCommand(pub String);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadRequest(pub String);

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Full(pub String);

/// Turns the error of a failed call into the answer that the daemon gets.
pub fn refusal(error: anyhow::Error) -> Refusal {
    let message = format!("{error:#}");
    if error.is::<BadSnapshot>() {
        Refusal::BadSnapshot(message)
    } else if error.is::<NoCommand>() {
        Refusal::NoCommand(message)
    } else if error.is::<BadRequest>() {
        Refusal::BadRequest(message)
    } else if error.is::<Full>() {
        Refusal::Full(message)
    } else {
        Refusal::Other(message)
    }
}
