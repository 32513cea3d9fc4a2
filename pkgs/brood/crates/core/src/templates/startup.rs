//! A template's start command, and the wait until a guest is ready.

use super::launch;
use crate::error::{Context, Result};
use crate::refuse;
use crate::state::names::owner_of;
use crate::templates::Template;
use crate::vm::execution::exit;
use crate::vm::{CommandEvent, Launcher, Urgency, WorkerClient};
use brood_api::{Command, Startup};
use brood_wire::command::{CommandId, End, Spec};
use std::path::Path;
use std::time::Duration;

const DEFAULT_TIMEOUT_MS: u64 = 120_000;
const INTERVAL: Duration = Duration::from_millis(100);
/// How much of the end of a command's output an error quotes.
const TAIL: usize = 1024;

/// Runs the template's start-up, if it has one, in a guest that has just booted. It returns once the guest is ready.
pub async fn run(launcher: &Launcher, guest: &WorkerClient, template: &Template) -> Result<()> {
    let Some(startup) = &template.spec.startup else { return Ok(()) };
    let mut started = None;
    if !startup.command.is_empty() {
        started = Some(guest.start_in_background(resolve(template, &startup.command)?).await?);
    }
    let Err(error) = wait(guest, template, startup, started).await else { return Ok(()) };
    let Some(command) = started else { return Err(error) };
    let Ok(output) = launcher.in_probe_time(guest.read(command, 0, None)).await else { return Err(error) };
    let output: Vec<u8> = output.chunks.into_iter().flat_map(|(_, chunk)| chunk).collect();
    refuse!(StartupFailed, "{error}{}", quote("; the start command wrote", &output))
}

/// Checks that a clone of the snapshot gets ready too. A server can be ready in the guest that started it, and not in
/// a clone, which has another address.
pub async fn try_clone(launcher: &Launcher, template: &Template, snapshot: &Path) -> Result<()> {
    let Some(startup) = &template.spec.startup else { return Ok(()) };
    let trial = async {
        let (worker, _) = launcher.blank(template.spec.shape, Urgency::Refill).await?;
        launcher.workers.network.set_owner_soon(&worker.id, owner_of(&template.name));
        let root = template.image.open_image()?;
        launch::load_and_run(launcher, &worker, &template.spec.network, root, snapshot).await?;
        wait(&worker, template, startup, None).await
    };
    trial.await.context("a sandbox restored from it failed")
}

fn resolve(template: &Template, argv: &[String]) -> Result<Spec> {
    template.defaults.resolve(&Command { argv: argv.into(), ..Command::default() }, true)
}

async fn wait(
    guest: &WorkerClient,
    template: &Template,
    startup: &Startup,
    started: Option<CommandId>,
) -> Result<()> {
    let timeout = Duration::from_millis(startup.timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS));
    let mut complaint = if startup.ready.is_empty() {
        "the start command has not ended, and there is no readiness check".to_owned()
    } else {
        "the readiness check has not ended".to_owned()
    };
    let poll = async {
        loop {
            let is_running = is_running(guest, started).await?;
            if !startup.ready.is_empty() {
                match check(guest, resolve(template, &startup.ready)?).await? {
                    Some(why) => complaint = why,
                    None => return Ok(()),
                }
            } else if !is_running {
                return Ok(());
            }
            tokio::time::sleep(INTERVAL).await;
        }
    };
    match tokio::time::timeout(timeout, poll).await {
        Ok(outcome) => outcome,
        Err(_) => refuse!(StartupFailed, "it was not ready within {timeout:?}: {complaint}"),
    }
}

/// Says whether the start command still runs, and fails if that has failed.
async fn is_running(guest: &WorkerClient, started: Option<CommandId>) -> Result<bool> {
    let Some(command) = started else { return Ok(false) };
    match guest.read(command, u64::MAX, None).await?.end {
        None => Ok(true),
        Some(End::Exited(0)) => Ok(false),
        Some(end) => refuse!(StartupFailed, "the start command {}", describe(end)),
    }
}

/// Runs the readiness check once, and returns why the guest is not ready, if it is not.
async fn check(guest: &WorkerClient, spec: Spec) -> Result<Option<String>> {
    let mut running = guest.start(spec).await?;
    let mut output = Vec::new();
    loop {
        match running.next().await? {
            CommandEvent::Output(_, chunk) => {
                output.extend(chunk);
                output.drain(..output.len().saturating_sub(TAIL));
            }
            CommandEvent::Ended(End::Exited(0)) => return Ok(None),
            CommandEvent::Ended(end) => {
                let wrote = quote(" and wrote", &output);
                return Ok(Some(format!("the readiness check {}{wrote}", describe(end))));
            }
        }
    }
}

fn describe(end: End) -> String {
    let exit = exit(end);
    let why = exit.message.map(|why| format!(" ({why})")).unwrap_or_default();
    format!("ended with status {}{why}", exit.code)
}

fn quote(lead: &str, output: &[u8]) -> String {
    match String::from_utf8_lossy(&output[output.len().saturating_sub(TAIL)..]).trim() {
        "" => String::new(),
        text => format!("{lead} {text:?}"),
    }
}
