//! Refusals, and the form that the protocol gives them.

use axum::http::header::CONTENT_LENGTH;
use axum::response::Response;
use brood_api::ErrorCode;
use brood_core::Error;
use serde::Serialize;

/// The body of a failed answer, other than that of a Connect call.
#[derive(Serialize)]
pub struct ErrorBody {
    /// The protocol repeats the HTTP status here.
    pub code: u16,
    pub message: String,
}

pub fn unsupported(feature: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::Unsupported, format!("brood does not support {feature}"))
}

/// Gives a failed answer the protocol's body. Any other answer passes unchanged.
pub fn restate(answer: Response) -> Response {
    let Some(error) = answer.extensions().get::<Error>() else { return answer };
    let body = ErrorBody { code: answer.status().as_u16(), message: error.to_string() };
    with_body(answer, &body)
}

/// Replaces an answer's JSON, and keeps its status and headers such as `Retry-After`.
pub fn with_body(mut answer: Response, body: &impl Serialize) -> Response {
    let bytes = serde_json::to_vec(body).expect("an error's body has only text and numbers");
    answer.headers_mut().remove(CONTENT_LENGTH);
    answer.map(|_| bytes.into())
}

#[tokio::test]
async fn a_failure_has_its_status_as_its_code() {
    use crate::http::Failure;
    use axum::response::IntoResponse;

    let answer = restate(Failure::from(unsupported("secrets")).into_response());
    assert_eq!(answer.status(), 501);
    let body = axum::body::to_bytes(answer.into_body(), 1024).await.unwrap();
    assert_eq!(body, r#"{"code":501,"message":"brood does not support secrets"}"#);
}
