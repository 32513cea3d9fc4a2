//! Pulls from mock registries on loopback.

mod addresses;
mod connections;
mod host;
mod mock;
mod proxies;
mod pulls;
mod redirects;
