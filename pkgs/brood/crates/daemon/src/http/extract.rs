//! Reading requests, so that every refusal is our own JSON error.

use super::failure::Failure;
use super::visitor::{Door, Visitor};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::{HeaderMap, StatusCode, request::Parts};
use brood_api::{ErrorCode, IDEMPOTENCY_KEY, MAX_REQUEST};
use brood_core::host::keys::Caller;
use brood_core::state::record::IdempotencyKey;
use brood_core::{Core, Error, Result, refuse};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

pub type SharedCore = axum::extract::State<Arc<Core>>;
/// The caller, whom the server has put on each request.
pub type Who = axum::Extension<Caller>;

/// A JSON body under any content type, and when its request's head arrived. An empty one is `{}`.
pub struct Body<T>(pub T, pub Instant);

/// A JSON body that must be there, where one that was left out by mistake must not pass for all the defaults.
pub struct Required<T>(pub T);

impl<T: DeserializeOwned, S: Sync + Send> FromRequest<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        let arrival = Instant::now();
        Ok(Self(read_json(request, b"{}").await?, arrival))
    }
}

impl<T: DeserializeOwned, S: Sync + Send> FromRequest<S> for Required<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        read_json(request, b"").await.map(Self)
    }
}

async fn read_json<T: DeserializeOwned>(request: Request, if_empty: &[u8]) -> Result<T, Failure> {
    let bytes = match Bytes::from_request(request, &()).await {
        Ok(bytes) => bytes,
        Err(error) if error.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            refuse!(TooLarge, "the request is over the limit of {MAX_REQUEST} bytes")
        }
        Err(error) => refuse!(BadRequest, "{error}"),
    };
    let text = match bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
        [] if if_empty.is_empty() => {
            refuse!(BadRequest, "the request has no body; `{{}}` asks for the defaults")
        }
        [] => if_empty,
        // serde would take an array as an object's fields in order.
        [b'[', ..] => refuse!(BadRequest, "the request's JSON is invalid: it is an array, not an object"),
        text => text,
    };
    match serde_json::from_slice(text) {
        Ok(value) => Ok(value),
        Err(error) => refuse!(BadRequest, "the request's JSON is invalid: {error}"),
    }
}

/// The variable parts of a route.
pub struct Path<T>(pub T);

impl<T: DeserializeOwned + Send, S: Sync + Send> FromRequestParts<S> for Path<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, Failure> {
        match axum::extract::Path::from_request_parts(parts, state).await {
            Ok(path) => Ok(Self(path.0)),
            Err(error) => refuse!(BadRequest, "{error}"),
        }
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync + Send> FromRequestParts<S> for Query<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Failure> {
        match axum::extract::Query::try_from_uri(&parts.uri) {
            Ok(query) => Ok(Self(query.0)),
            Err(error) => refuse!(BadRequest, "{error}"),
        }
    }
}

#[derive(utoipa::IntoParams)]
#[into_params(parameter_in = Header)]
pub struct KeyHeader {
    /// Up to 255 visible ASCII characters. The same request with the same key makes no second sandbox.
    #[param(rename = "Idempotency-Key")]
    _key: Option<String>,
}

impl KeyHeader {
    pub fn read(
        caller: &Caller,
        headers: &HeaderMap,
        request: &impl Serialize,
    ) -> Result<Option<IdempotencyKey>> {
        let Some(value) = headers.get(IDEMPOTENCY_KEY) else { return Ok(None) };
        let Some(name) = value.to_str().ok().filter(|name| (1..=255).contains(&name.len())) else {
            refuse!(BadRequest, "the idempotency key is not 1 to 255 visible ASCII characters");
        };
        let request = hex::encode(Sha256::digest(serde_json::to_vec(&(name, request))?));
        // Each API key has names of its own. No header holds a line break.
        let name = match caller.owner() {
            Some(owner) => format!("{owner}\n{name}"),
            None => name.into(),
        };
        Ok(Some(IdempotencyKey { name, request }))
    }
}

/// Reads a raw body of any length.
pub fn chunks(body: axum::body::Body) -> impl Stream<Item = Result<Bytes>> + Unpin {
    body.into_data_stream()
        .map_err(|error| Error::new(ErrorCode::BadRequest, format!("the request broke off: {error}")))
}

/// Whether the request came in on the fleet's socket.
pub struct ViaGateway(pub bool);

impl<S: Sync> FromRequestParts<S> for ViaGateway {
    type Rejection = Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(Self(request.extensions.get::<Arc<Visitor>>().is_some_and(|visitor| visitor.door == Door::Fleet)))
    }
}
