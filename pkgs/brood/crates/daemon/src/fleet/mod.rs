//! A host behind gateways. They and the other hosts come in on the sockets named `fleet`, with certificates.

mod peers;
mod routes;
mod tls;

pub use peers::other_hosts;
pub use routes::{HEALTH, check_name, check_route, is_create, mark_refusal};
pub use tls::{Identity, WEIGHT_PROTOCOL};
