//! What the other hosts of a fleet add to a listing.

use super::failure::Failure;
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::response::{IntoResponseParts, ResponseParts};
use brood_api::UNANSWERED_HEADER;
use brood_core::Error;
use futures_util::future::BoxFuture;
use serde_json::Value;
use std::convert::Infallible;
use std::sync::Arc;

/// The header names this many hosts, and counts the rest.
const MAX_NAMED: usize = 100;

/// A request for any host has one of these as an extension.
pub trait OtherHosts: Send + Sync {
    /// Puts the same request to each of them, with its client's own key.
    fn ask<'a>(&'a self, request: &'a Parts) -> BoxFuture<'a, Peers>;
}

/// What the others answered. They are asked only if the request is for any host.
#[derive(Default)]
pub struct Peers {
    /// These stay plain JSON, since a host of a later release may have fields that we do not know.
    pub items: Vec<Value>,
    /// Whether any has another page.
    pub has_more: bool,
    pub unanswered: Unanswered,
}

/// The names of the hosts that did not answer, for a header of our own answer.
#[derive(Default)]
pub struct Unanswered(pub Vec<String>);

impl<S: Sync> FromRequestParts<S> for Peers {
    type Rejection = Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Ok(match request.extensions.get::<Arc<dyn OtherHosts>>() {
            Some(other_hosts) => other_hosts.ask(request).await,
            None => Self::default(),
        })
    }
}

impl IntoResponseParts for Unanswered {
    type Error = Failure;

    fn into_response_parts(mut self, mut answer: ResponseParts) -> Result<ResponseParts, Failure> {
        if self.0.len() > MAX_NAMED {
            let more = self.0.drain(MAX_NAMED..).len();
            self.0.push(format!("{more} more"));
        }
        if !self.0.is_empty() {
            let names = self.0.join(", ").parse().map_err(Error::internal)?;
            answer.headers_mut().insert(UNANSWERED_HEADER, names);
        }
        Ok(answer)
    }
}
