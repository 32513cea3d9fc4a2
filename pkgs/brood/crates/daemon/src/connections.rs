//! A declared pool's own socket: each connection gets a fresh VM, as a command's stdin and stdout.

use crate::create::Created;
use crate::daemon::Daemon;
use crate::keys::Caller;
use crate::label::Purpose;
use crate::worker::Ending;
use anyhow::{Context, Result};
use brood_api::{Command, CreateSandbox};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

/// Returns once the worker has the connection. On a failure the client sees it close.
pub async fn serve(daemon: &Arc<Daemon>, template: &str, connection: OwnedFd) -> Result<()> {
    let (arrival, settings) = (Instant::now(), daemon.launcher.settings.now());
    let socket = settings.config.templates.get(template).and_then(|it| it.socket.as_ref());
    let socket = socket.context("the configuration gives it no socket.command")?;
    let request =
        CreateSandbox { template: template.into(), timeout_ms: socket.timeout, ..CreateSandbox::default() };
    let order = daemon.order(&Caller::Local, request, Purpose::Connection, None, arrival).await?;
    let command = Command {
        argv: socket.command.clone(),
        user: socket.user.clone(),
        stdin: true,
        ..Command::default()
    };
    let spec = order.template.defaults.with_env(&order.request.env).resolve(&command, true)?;
    if let Created::New(sandbox, _afterwards) = daemon.create(order).await? {
        let line = daemon.sandboxes.line(&sandbox.id)?;
        let served =
            daemon.launcher.in_time("handing over the connection", line.serve(spec, connection)).await;
        served
            .inspect_err(|error| daemon.sandboxes.end(&sandbox.id, Ending::failed(format!("{error:#}"))))?;
    }
    Ok(())
}
