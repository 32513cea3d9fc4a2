//! From the sockets that systemd passes in to the adapter that a request is for.

mod certificates;
mod daemon;
mod gate;
mod http1;
mod idle;
mod listeners;
mod movable;
mod process;
mod remote;
mod sockets;

pub use daemon::Daemon;
pub use listeners::Listener;
pub use process::run;
pub use sockets::serve;
