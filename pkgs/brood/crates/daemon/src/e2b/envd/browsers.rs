//! Cross-origin requests, which let the SDK run in a browser.

use axum::extract::Request;
use axum::http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_REQUEST_HEADERS,
};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};

/// A page of any origin may call, since only a token or a signature lets a request pass, and never a cookie.
pub async fn for_browsers<F: Future<Output = Response>>(
    request: Request,
    serve: impl FnOnce(Request) -> F,
) -> Response {
    let mut answer =
        if request.method() == Method::OPTIONS { preflight(&request) } else { serve(request).await };
    answer.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
    answer
}

fn preflight(request: &Request) -> Response {
    let mut answer = StatusCode::NO_CONTENT.into_response();
    if let Some(wanted) = request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS) {
        answer.headers_mut().insert(ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    answer
}
