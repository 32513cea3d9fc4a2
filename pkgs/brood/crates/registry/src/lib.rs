//! Pulls images from registries into a cache of blobs.
//!
//! A pull reads downwards: `pull` finds what a name needs, `session` downloads and verifies each blob, `source`
//! and `auth` log in, `request` follows redirects, `route` decides whether and how each URL may be reached, and
//! `client` sends the request.

mod access;
mod address;
mod auth;
mod blocking;
mod cache;
mod client;
mod diagnosis;
mod fault;
mod manifest;
mod network;
mod pull;
mod reply;
mod request;
mod route;
mod scratch;
mod session;
mod source;
mod tls;
mod urls;

pub use access::Access;
pub use cache::{Blob, Cache};
pub use network::{Network, Proxies};
pub use pull::Resolved;
