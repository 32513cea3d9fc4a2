//! The three forms in which a client of envd expects to hear of a failure.

use super::connect::{self, STREAM_TYPE};
use super::fault::Fault;
use crate::e2b::errors::{ErrorBody, with_body};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use brood_core::{Core, Error};

#[derive(Clone, Copy)]
pub enum Form {
    /// A plain HTTP request gets its status repeated in the body.
    Http,
    /// A Connect call gets one of Connect's codes.
    Call,
    /// A Connect stream gets the status 200, and the failure as its last message.
    Stream,
}

impl Form {
    pub fn of(head: &Parts) -> Self {
        // Only the path of a Connect service has a dot, as in `/process.Process/Start`.
        if !head.uri.path().contains('.') {
            Self::Http
        } else if connect::is_stream(&head.headers) {
            Self::Stream
        } else {
            Self::Call
        }
    }

    /// Gives a failed answer this form. Any other answer passes unchanged.
    pub fn restate(self, core: &Core, id: Option<&str>, mut answer: Response) -> Response {
        let Some(error) = answer.extensions().get::<Error>() else { return answer };
        let fault = Fault::of(core, id, error);
        *answer.status_mut() = fault.status;
        match self {
            Self::Http => {
                with_body(answer, &ErrorBody { code: fault.status.as_u16(), message: fault.error.message })
            }
            Self::Call => with_body(answer, &fault.error),
            Self::Stream => ([(CONTENT_TYPE, STREAM_TYPE)], connect::end(Some(fault))).into_response(),
        }
    }
}
