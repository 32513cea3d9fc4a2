//! Why a worker ended, or is to end.

use brood_api::{EndCause, ErrorCode};
use std::fmt::Display;

#[derive(Clone, Debug)]
pub struct Ending {
    pub cause: EndCause,
    pub reason: String,
    pub console: Vec<u8>,
    /// The code of the error for those who were waiting on the worker.
    pub code: ErrorCode,
}

impl Ending {
    pub fn new(cause: EndCause, reason: impl Display) -> Self {
        Self { cause, reason: reason.to_string(), console: Vec::new(), code: ErrorCode::GuestFailed }
    }

    pub fn failed(reason: impl Display) -> Self {
        Self::new(EndCause::Failed, reason)
    }
}
