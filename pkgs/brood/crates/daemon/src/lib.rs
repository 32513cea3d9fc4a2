//! The daemon's HTTP side. It is not root, and does not link the VMM.
//!
//! | module | holds |
//! |---|---|
//! | [`server`] | sockets, TLS, keys on requests, and routing by host name |
//! | `v1`, `e2b`, `previews`, `fleet` | adapters, each of which calls [`brood_core`] and never another |
//! | `http` | what adapters share: extractors, guards, and the answer for an error |

mod e2b;
mod fleet;
mod http;
mod previews;
pub mod server;
mod v1;

pub use v1::description;
