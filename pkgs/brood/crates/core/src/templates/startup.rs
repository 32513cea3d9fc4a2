//! A template's start command, and the wait until a guest is ready.

use super::launch;
use crate::error::{Context, Error, Result};
use crate::refuse;
use crate::state::names::owner_of;
use crate::templates::Template;
use crate::vm::execution::exit;
use crate::vm::{Launcher, Progress, Urgency, WorkerClient};
use brood_api::{Command, ErrorCode, Startup};
use brood_wire::command::{CommandId, End, Spec};
use std::path::Path;
use std::time::Duration;

const DEFAULT_TIMEOUT_MS: u64 = 120_000;
const INTERVAL: Duration = Duration::from_millis(100);
/// How much of the end of a command's output an error quotes.
const TAIL: usize = 1024;

/// For a guest that has just booted. It returns once that is ready, at once if the template has no start-up.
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

/// A server can be ready in the guest that started it, and not in a clone, which has another address.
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
    let mut complaint = match startup.ready.is_empty() {
        true => "the start command has not ended, and there is no readiness check".to_owned(),
        false => "the readiness check has not ended".to_owned(),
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
    let outcome = tokio::time::timeout(timeout, poll).await;
    outcome.map_err(|_| {
        Error::new(ErrorCode::StartupFailed, format!("it was not ready within {timeout:?}: {complaint}"))
    })?
}

/// It fails if the start command has.
async fn is_running(guest: &WorkerClient, started: Option<CommandId>) -> Result<bool> {
    let Some(command) = started else { return Ok(false) };
    match guest.read(command, u64::MAX, None).await?.end {
        None => Ok(true),
        Some(End::Exited(0)) => Ok(false),
        Some(end) => refuse!(StartupFailed, "the start command {}", describe(end)),
    }
}

/// Why the guest is not ready, if it is not.
async fn check(guest: &WorkerClient, spec: Spec) -> Result<Option<String>> {
    let (mut running, mut output) = (guest.start(spec).await?, Vec::new());
    loop {
        match running.next().await? {
            Progress::Output(_, chunk) => {
                output.extend(chunk);
                output.drain(..output.len().saturating_sub(TAIL));
            }
            Progress::Ended(End::Exited(0)) => return Ok(None),
            Progress::Ended(end) => {
                return Ok(Some(format!(
                    "the readiness check {}{}",
                    describe(end),
                    quote(" and wrote", &output)
                )));
            }
        }
    }
}

fn describe(end: End) -> String {
    let exit = exit(end);
    format!(
        "ended with status {}{}",
        exit.code,
        exit.message.map(|why| format!(" ({why})")).unwrap_or_default()
    )
}

fn quote(lead: &str, output: &[u8]) -> String {
    match String::from_utf8_lossy(&output[output.len().saturating_sub(TAIL)..]).trim() {
        "" => String::new(),
        text => format!("{lead} {text:?}"),
    }
}
