//! How an error becomes an answer.

use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use brood_api::ErrorCode;
use brood_core::Error;

/// An error as an answer. The answer has the [`Error`] as an extension, for another protocol to restate.
pub struct Failure(Error);

pub type Answer<T> = Result<T, Failure>;

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let error = self.0;
        let status = match error.code {
            ErrorCode::BadRequest | ErrorCode::LocalToHost => StatusCode::BAD_REQUEST,
            ErrorCode::NotFound => StatusCode::NOT_FOUND,
            ErrorCode::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorCode::ImageUnreadable
            | ErrorCode::BadImage
            | ErrorCode::PullFailed
            | ErrorCode::StartupFailed
            | ErrorCode::StepFailed => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorCode::GuestFailed
            | ErrorCode::Declared
            | ErrorCode::KeyInUse
            | ErrorCode::Paused
            | ErrorCode::CannotRestore
            | ErrorCode::Conflict
            | ErrorCode::RolledBack
            | ErrorCode::FileRefused => StatusCode::CONFLICT,
            ErrorCode::Unauthorized => StatusCode::UNAUTHORIZED,
            ErrorCode::Forbidden => StatusCode::FORBIDDEN,
            ErrorCode::OverQuota | ErrorCode::AtCapacity => StatusCode::TOO_MANY_REQUESTS,
            ErrorCode::PortClosed | ErrorCode::HostHungUp => StatusCode::BAD_GATEWAY,
            ErrorCode::Unsupported => StatusCode::NOT_IMPLEMENTED,
            ErrorCode::NotReady
            | ErrorCode::Draining
            | ErrorCode::HostUnreachable
            | ErrorCode::Restarting
            | ErrorCode::BadSnapshot
            | ErrorCode::KvmUnusable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorCode::Internal => {
                tracing::error!("{error}");
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        let advice = match error.code {
            ErrorCode::Unauthorized => Some([(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))]),
            ErrorCode::AtCapacity => Some([(RETRY_AFTER, HeaderValue::from_static("1"))]),
            _ => None,
        };
        (status, advice, Extension(error.clone()), Json(brood_api::Error::from(error))).into_response()
    }
}
