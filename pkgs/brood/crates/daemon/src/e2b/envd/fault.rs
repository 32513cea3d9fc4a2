//! A failure as envd would report it. The SDKs choose an exception by its code, and at times by its words.

use super::connect::{self, STREAM_TYPE};
use crate::daemon::Daemon;
use crate::e2b::with_body;
use crate::error::flatten;
use axum::http::header::CONTENT_TYPE;
use axum::http::{StatusCode, request::Parts};
use axum::response::{IntoResponse, Response};
use brood_api::{Error, ErrorCode};
use serde_json::{Value, json};

pub struct Fault {
    /// Connect's.
    code: &'static str,
    status: StatusCode,
    message: String,
}

impl Fault {
    pub fn timed_out() -> Self {
        Self {
            code: "deadline_exceeded",
            status: StatusCode::GATEWAY_TIMEOUT,
            message: "its timeout passed".into(),
        }
    }

    pub fn of(daemon: &Daemon, id: Option<&str>, error: &anyhow::Error) -> Self {
        let Error { code, mut message } = flatten(error);
        let is_gone = |id| !daemon.sandboxes.line(id).is_ok_and(|line| line.ending().is_none());
        let (code, status) = match code {
            ErrorCode::Unauthorized => ("unauthenticated", StatusCode::UNAUTHORIZED),
            ErrorCode::OverQuota | ErrorCode::AtCapacity => {
                ("resource_exhausted", StatusCode::TOO_MANY_REQUESTS)
            }
            ErrorCode::Draining => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
            _ if id.is_some_and(is_gone) => {
                message = format!("the sandbox was not found: {message}");
                ("unavailable", StatusCode::BAD_GATEWAY)
            }
            ErrorCode::BadRequest if message.contains("/etc/passwd has no user") => {
                ("unauthenticated", StatusCode::UNAUTHORIZED)
            }
            ErrorCode::FileRefused if message.ends_with(&rustix::io::Errno::NOSPC.to_string()) => {
                ("internal", StatusCode::INSUFFICIENT_STORAGE)
            }
            ErrorCode::BadRequest | ErrorCode::TooLarge | ErrorCode::FileRefused => {
                ("invalid_argument", StatusCode::BAD_REQUEST)
            }
            ErrorCode::NotFound => ("not_found", StatusCode::NOT_FOUND),
            ErrorCode::Conflict => ("already_exists", StatusCode::CONFLICT),
            ErrorCode::Unsupported => ("unimplemented", StatusCode::NOT_IMPLEMENTED),
            ErrorCode::Restarting => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
            _ => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
        };
        Self { code, status, message }
    }

    pub fn json(&self) -> Value {
        json!({"code": self.code, "message": self.message})
    }
}

/// How a request expects to hear of a failure.
#[derive(Clone, Copy)]
pub enum Form {
    Http,
    Call,
    Stream,
}

impl Form {
    pub fn of(head: &Parts) -> Self {
        match head.headers.get(CONTENT_TYPE) {
            _ if !head.uri.path().contains('.') => Self::Http,
            Some(kind) if kind.as_bytes().starts_with(STREAM_TYPE.as_bytes()) => Self::Stream,
            _ => Self::Call,
        }
    }

    pub fn restate(self, daemon: &Daemon, id: Option<&str>, mut answer: Response) -> Response {
        let Some(error) = answer.extensions().get::<Error>() else { return answer };
        let fault = Fault::of(daemon, id, &error.clone().into());
        let body = match self {
            Self::Http => json!({"code": fault.status.as_u16(), "message": fault.message}),
            Self::Call => fault.json(),
            Self::Stream => {
                return ([(CONTENT_TYPE, STREAM_TYPE)], connect::end(Some(fault))).into_response();
            }
        };
        *answer.status_mut() = fault.status;
        with_body(answer, body.to_string())
    }
}
