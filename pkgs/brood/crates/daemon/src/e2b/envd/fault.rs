//! A failure as envd would report it. The SDKs choose an exception by its code, and at times by its words.

use super::messages::connect::{ConnectCode, ConnectError};
use axum::http::StatusCode;
use brood_api::ErrorCode;
use brood_core::{Core, Detail, Error};

pub struct Fault {
    pub status: StatusCode,
    pub error: ConnectError,
}

impl Fault {
    pub fn timed_out() -> Self {
        let error =
            ConnectError { code: ConnectCode::DeadlineExceeded, message: "its timeout passed".into() };
        Self { status: StatusCode::GATEWAY_TIMEOUT, error }
    }

    /// Translates an error. If the sandbox `id` no longer runs, the SDKs are told so in place of most errors.
    pub fn of(core: &Core, id: Option<&str>, error: &Error) -> Self {
        let mut message = error.to_string();
        let is_gone = |id| {
            !core
                .sandbox(id)
                .and_then(|sandbox| sandbox.worker())
                .is_ok_and(|worker| worker.ending().is_none())
        };
        let (code, status) = match error.code {
            ErrorCode::Unauthorized => (ConnectCode::Unauthenticated, StatusCode::UNAUTHORIZED),
            ErrorCode::OverQuota | ErrorCode::AtCapacity => {
                (ConnectCode::ResourceExhausted, StatusCode::TOO_MANY_REQUESTS)
            }
            ErrorCode::Draining | ErrorCode::RolledBack => {
                (ConnectCode::Unavailable, StatusCode::SERVICE_UNAVAILABLE)
            }
            _ if id.is_some_and(is_gone) => {
                // Clients look for both phrases. The second is for a request that the sandbox's end has cut short.
                message = match error.code {
                    ErrorCode::GuestFailed => format!(
                        "the sandbox was not found; the sandbox was killed or reached its end of life: {message}"
                    ),
                    _ => format!("the sandbox was not found: {message}"),
                };
                (ConnectCode::Unavailable, StatusCode::BAD_GATEWAY)
            }
            _ if error.detail == Some(Detail::UnknownUser) => {
                (ConnectCode::Unauthenticated, StatusCode::UNAUTHORIZED)
            }
            _ if error.detail == Some(Detail::GuestDiskFull) => {
                (ConnectCode::Internal, StatusCode::INSUFFICIENT_STORAGE)
            }
            ErrorCode::BadRequest | ErrorCode::TooLarge | ErrorCode::FileRefused => {
                (ConnectCode::InvalidArgument, StatusCode::BAD_REQUEST)
            }
            ErrorCode::NotFound => (ConnectCode::NotFound, StatusCode::NOT_FOUND),
            ErrorCode::Conflict => (ConnectCode::AlreadyExists, StatusCode::CONFLICT),
            ErrorCode::Unsupported => (ConnectCode::Unimplemented, StatusCode::NOT_IMPLEMENTED),
            ErrorCode::Restarting => (ConnectCode::Unavailable, StatusCode::SERVICE_UNAVAILABLE),
            _ => (ConnectCode::Internal, StatusCode::INTERNAL_SERVER_ERROR),
        };
        Self { status, error: ConnectError { code, message } }
    }
}
