//! How an error becomes an answer.

use crate::error::flatten;
use axum::Json;
use axum::http::StatusCode;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::response::{IntoResponse, Response};
use brood_proto::api::ErrorCode;

pub struct Failure(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let error = flatten(&self.0);
        let status = match error.code {
            ErrorCode::BadRequest => StatusCode::BAD_REQUEST,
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
            | ErrorCode::FileRefused => StatusCode::CONFLICT,
            ErrorCode::Unauthorized => {
                return (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], Json(error))
                    .into_response();
            }
            ErrorCode::Forbidden => StatusCode::FORBIDDEN,
            ErrorCode::OverQuota => StatusCode::TOO_MANY_REQUESTS,
            ErrorCode::PortClosed => StatusCode::BAD_GATEWAY,
            ErrorCode::AtCapacity => {
                return (StatusCode::TOO_MANY_REQUESTS, [(RETRY_AFTER, "1")], Json(error)).into_response();
            }
            ErrorCode::NotReady | ErrorCode::Restarting | ErrorCode::BadSnapshot | ErrorCode::KvmUnusable => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            ErrorCode::Internal => {
                tracing::error!("{}", error.message);
                StatusCode::INTERNAL_SERVER_ERROR
            }
        };
        (status, Json(error)).into_response()
    }
}
