//! A declared pool's own socket: each connection gets a fresh VM, as a command's stdin and stdout.

use super::create::{self, Created};
use super::parts::Sandboxes;
use crate::error::{Context, Result};
use crate::host::keys::Caller;
use crate::state::record::Purpose;
use crate::vm::Ending;
use brood_api::{Command, CreateSandbox};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

/// Returns once the worker has the connection. On a failure the client sees it close.
pub async fn serve(shared: &Arc<Sandboxes>, template: &str, connection: OwnedFd) -> Result<()> {
    let arrival = Instant::now();
    let settings = shared.host.settings.now();
    let socket = settings.config.templates.get(template).and_then(|declared| declared.socket.as_ref());
    let socket = socket.context("the configuration gives it no socket.command")?;
    let request =
        CreateSandbox { template: template.into(), timeout_ms: socket.timeout, ..CreateSandbox::default() };
    let order = create::order(shared, &Caller::Local, request, Purpose::Connection, None, arrival).await?;
    let command = Command {
        argv: socket.command.clone(),
        user: socket.user.clone(),
        stdin: true,
        ..Command::default()
    };
    let spec = order.defaults.resolve(&command, true)?;
    if let Created::New(sandbox, _after_reply) = create::create(shared, order).await? {
        let worker = sandbox.worker()?;
        let served =
            shared.launcher.in_time("handing over the connection", worker.serve(spec, connection)).await;
        served.inspect_err(|error| sandbox.end(Ending::failed(error)))?;
    }
    Ok(())
}
