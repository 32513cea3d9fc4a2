//! A connection to a server on a guest's loopback. It goes by way of the agent, so no network policy has a say.

use super::handle::Handle;
use crate::error::Result;
use crate::host::bulk::Flow;
use crate::refuse;
use brood_wire::command::CHUNK;
use brood_wire::task::Task;
use std::sync::Arc;
use tokio::io::DuplexStream;
use tokio_util::task::AbortOnDropHandle;

/// Dropping it cuts the connection that it came with.
pub struct Tunnel {
    _relay: AbortOnDropHandle<()>,
    flow: Arc<Flow>,
}

impl Tunnel {
    /// Runs work that only moves the connection's bytes. It goes to a bulk thread once the sandbox has moved many.
    pub async fn carry<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        self.flow.clone().carry(work).await
    }
}

pub async fn connect(sandbox: &Handle, port: u16) -> Result<(DuplexStream, Tunnel)> {
    if port == 0 {
        refuse!(BadRequest, "the port is 0, and must be 1 to 65535");
    }
    let task = sandbox.start_task(Task::Connect(port), None).await?;
    let task = sandbox.launcher().in_time("connecting to the port", task.opened()).await?;
    let (theirs, ours) = tokio::io::duplex(CHUNK);
    let flow = task.flow();
    let relay = tokio::spawn(flow.clone().carry(task.relay(ours)));
    Ok((theirs, Tunnel { _relay: AbortOnDropHandle::new(relay), flow }))
}
