//! The host under test, and the ways in which a test drives it.

mod checks;
mod client;
mod daemon;
mod fake;
mod host;
mod image;
mod operator;
mod requests;
mod routes;
mod tls;
mod waiting;

pub use client::{Answer, Client, Exchange};
pub use fake::Trap;
pub use host::Host;
pub use image::{Image, pack};
pub use requests::{GeneratedKey, ids, mounts};
pub use routes::{described_routes, fill_in};
pub use waiting::{PATIENCE, until, until_eq, until_some};
