//! What the adapters share.

mod access;
pub mod extract;
mod failure;
pub mod gateway;
pub mod guest_tls;
pub mod interpreter;
mod peers;
pub mod pem;
mod room;
mod target;
mod undelivered;
mod visitor;

pub use access::{admins_only, owner_only};
pub use extract::{SharedCore, Who};
pub use failure::{Answer, Failure};
pub use peers::{OtherHosts, Peers};
pub use room::Room;
pub use target::Target;
pub use undelivered::Undelivered;
pub use visitor::{Door, Visitor};
