//! The core's one error type. A failure gets its code where it happens, and gathers context on the way up.
//!
//! Callers decide by [`Error::code`] and [`Error::detail`]. The message is for people alone.

use brood_api::ErrorCode;
use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    /// What the API calls it.
    pub code: ErrorCode,
    pub detail: Option<Detail>,
    pub(crate) message: String,
}

/// What some caller must tell apart from other failures of the same code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Detail {
    /// The guest has no such user.
    UnknownUser,
    /// The file system in the guest is full.
    GuestDiskFull,
    /// The zygote ended before it answered, and may or may not have done what was asked.
    ZygoteStopped,
    /// The daemon may not read an image's files.
    ImageUnreadable,
    /// The host's disk is full or one of its tools is missing, so the input is not to blame.
    HostAtFault,
}

impl Error {
    pub fn new(code: ErrorCode, message: impl Display) -> Self {
        Self { code, detail: None, message: format!("{message:#}") }
    }

    pub fn bad_request(message: impl Display) -> Self {
        Self::new(ErrorCode::BadRequest, message)
    }

    pub fn internal(message: impl Display) -> Self {
        Self::new(ErrorCode::Internal, message)
    }

    pub fn with_detail(self, detail: Detail) -> Self {
        Self { detail: Some(detail), ..self }
    }

    /// Puts what was being done before the message.
    pub fn context(self, doing: impl Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }
}

impl From<Error> for brood_api::Error {
    fn from(error: Error) -> Self {
        Self { code: error.code, message: error.message }
    }
}

/// Says what was being done when something failed, or what is missing.
pub trait Context<T>: Sized {
    fn with_context<D: Display>(self, doing: impl FnOnce() -> D) -> Result<T>;

    fn context(self, doing: impl Display) -> Result<T> {
        self.with_context(|| doing)
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn with_context<D: Display>(self, doing: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().context(doing()))
    }
}

impl<T> Context<T> for Option<T> {
    fn with_context<D: Display>(self, missing: impl FnOnce() -> D) -> Result<T> {
        self.ok_or_else(|| Error::internal(missing()))
    }
}

/// Returns from the function with an error of that code.
#[macro_export]
macro_rules! refuse {
    ($code:ident, $($message:tt)+) => {
        return Err($crate::error::Error::new(brood_api::ErrorCode::$code, format_args!($($message)+)).into())
    };
}
