//! A connection to a server on a guest's loopback. It goes by way of the agent, so no network policy has a say.

use super::handle::Handle;
use crate::error::Result;
use crate::refuse;
use brood_wire::command::CHUNK;
use brood_wire::task::Task;
use tokio::io::DuplexStream;
use tokio::task::AbortHandle;

/// Dropping it cuts the connection that it came with.
pub struct Tunnel(AbortHandle);

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub async fn connect(sandbox: &Handle, port: u16) -> Result<(DuplexStream, Tunnel)> {
    if port == 0 {
        refuse!(BadRequest, "the port is 0, and must be 1 to 65535");
    }
    let task = sandbox.start_task(Task::Connect(port), None).await?;
    let task = sandbox.launcher().in_time("connecting to the port", task.opened()).await?;
    let (theirs, ours) = tokio::io::duplex(CHUNK);
    Ok((theirs, Tunnel(tokio::spawn(task.relay(ours)).abort_handle())))
}
