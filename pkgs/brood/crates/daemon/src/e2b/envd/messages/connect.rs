//! The messages of the Connect protocol itself.

use serde::Serialize;

/// A message with no fields, which is `{}`.
#[derive(Serialize)]
pub struct Empty {}

/// The last message of a stream.
#[derive(Serialize)]
pub struct EndOfStream {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ConnectError>,
}

#[derive(Serialize)]
pub struct ConnectError {
    pub code: ConnectCode,
    pub message: String,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ConnectCode {
    AlreadyExists,
    DeadlineExceeded,
    Internal,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
    Unimplemented,
}
