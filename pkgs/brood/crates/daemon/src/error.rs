//! Failures carry an API code from where they happen, and gather context on the way up.

use brood_api::{Error, ErrorCode};

/// Returns from the function with a coded error.
macro_rules! refuse {
    ($code:ident, $($message:tt)+) => {
        return Err($crate::error::coded(brood_api::ErrorCode::$code, format_args!($($message)+)).into())
    };
}
pub(crate) use refuse;

pub fn coded(code: ErrorCode, message: impl std::fmt::Display) -> anyhow::Error {
    Error::new(code, message).into()
}

pub fn bad_request(why: String) -> anyhow::Error {
    coded(ErrorCode::BadRequest, why)
}

pub fn code_of(error: &anyhow::Error) -> ErrorCode {
    error.downcast_ref::<Error>().map_or(ErrorCode::Internal, |error| error.code)
}

/// The whole chain as one message.
pub fn flatten(error: &anyhow::Error) -> Error {
    Error::new(code_of(error), error)
}

/// Runs `work` where it may block.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
