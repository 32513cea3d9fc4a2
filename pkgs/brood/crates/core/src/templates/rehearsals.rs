//! Rehearsals: commands that run ahead of any tenant, so that a sandbox's first command finds its files and pages ready.
//!
//! Each runs twice, and neither run reaches a sandbox.
//!
//! 1. [`warm_up`] runs it in the guest that becomes the snapshot, where the agent discards all that it writes. That
//!    leaves its files in the page cache, which all clones share.
//! 2. [`record`] runs it in a clone of the snapshot, which is thrown away. Only the list of the pages that it used is kept.

use super::launch;
use super::template::Template;
use crate::error::Result;
use crate::state::names::owner_of;
use crate::state::saved;
use crate::vm::{CommandEvent, Launcher, Start, Urgency, WorkerClient};
use brood_api::{Command, Network};
use brood_wire::command::{INTERPRETERS, LOGIN_SHELL, PYTHON, REHEARSAL, Spec};
use brood_wire::task::Task;
use brood_wire::worker::Call;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

/// A guest's kernel frees some things a few ticks late. Every clone would repeat what is left of that at the snapshot.
const SETTLING: Duration = Duration::from_millis(50);

/// Prepares a guest that has just booted for its snapshot. A command that is missing, fails or hangs is no fault of the
/// template.
pub(super) async fn warm_up(launcher: &Launcher, guest: &WorkerClient, template: &Template) -> Result<()> {
    for spec in rehearsals(template, INTERPRETERS)? {
        rehearse(launcher, guest, Spec { task: Some(Task::Rehearse), ..spec }).await?;
    }
    // Some of that freeing waits for other freeing, so it takes more than one round.
    for _ in 0..2 {
        tokio::time::sleep(SETTLING).await;
        start_a_process(launcher, guest, template).await?;
    }
    Ok(())
}

/// Writes the working set of the guest in `folder` into a new file. It fails only if a clone cannot start a process.
pub(super) async fn record(
    launcher: &Launcher,
    template: &Template,
    folder: &Path,
    into: &Path,
) -> Result<()> {
    let spec = &template.spec;
    let file = File::create_new(into)?;
    let (clone, _) = launcher.blank(spec.shape, Urgency::Recording).await?;
    let _watched = launcher.builds.watch(&clone, owner_of(&template.name), spec.shape, spec.disk_mib);
    // Nobody has asked for this clone, so its programs must not act on the world.
    let network = Network { enabled: false, ..Network::default() };
    let root = template.image.open_image()?;
    if spec.startup.is_some() || spec.saved.is_some() {
        launch::load_and_run(launcher, &clone, &network, root, folder).await?;
    } else {
        launcher.bring_up(&clone, &network, root, Start::Restore(saved::open_whole(folder)?)).await?;
    }
    let note_pages = async || {
        let recorded = clone.call(Call::RecordWorkingSet, vec![file.try_clone()?]);
        launcher.in_time("recording its working set", recorded).await
    };
    start_a_process(launcher, &clone, template).await?;
    note_pages().await?;

    // Node is left out, since each member would have to hold the many pages that it writes.
    for rehearsal in rehearsals(template, &[PYTHON])? {
        let rehearsed = async {
            rehearse(launcher, &clone, rehearsal).await?;
            note_pages().await
        };
        if let Err(error) = rehearsed.await {
            tracing::warn!(template = template.name, "a rehearsal of {} failed: {error}", template.name);
            break;
        }
    }
    clone.kill("its working set is recorded");
    // Once the worker is gone, nobody can write to the file.
    clone.exited().await;
    Ok(())
}

/// The template's own come first, because a working set that is full takes no more pages.
fn rehearsals(template: &Template, interpreters: &[&[&str]]) -> Result<Vec<Spec>> {
    let mut specs = Vec::new();
    for argv in &template.spec.rehearse {
        specs.push(template.defaults.resolve(&Command { argv: argv.clone(), ..Command::default() }, true)?);
    }
    // As the E2B adapter runs it: in the home of the SDKs' user, unless the image names another.
    specs.push(Spec { login: true, workdir: String::new(), ..in_root_folder(template, LOGIN_SHELL)? });
    for argv in interpreters {
        specs.push(in_root_folder(template, argv)?);
    }
    Ok(specs)
}

fn in_root_folder(template: &Template, argv: &[&str]) -> Result<Spec> {
    let argv = argv.iter().map(|&word| word.into()).collect();
    template.defaults.resolve(&Command { argv, workdir: Some("/".into()), ..Command::default() }, false)
}

/// An image without a shell gets as far as the failed `exec`.
async fn start_a_process(launcher: &Launcher, guest: &WorkerClient, template: &Template) -> Result<()> {
    let shell = run_and_ignore_output(guest, in_root_folder(template, REHEARSAL)?);
    launcher.in_time("running `/bin/sh -c :` in the guest", shell).await
}

async fn rehearse(launcher: &Launcher, guest: &WorkerClient, spec: Spec) -> Result<()> {
    let patience = launcher.host.settings.now().config.ready_timeout / 4;
    let timeout_ms = Some(patience.as_millis().max(1).try_into()?);
    launcher.in_time("a rehearsal", run_and_ignore_output(guest, Spec { timeout_ms, ..spec })).await
}

async fn run_and_ignore_output(guest: &WorkerClient, spec: Spec) -> Result<()> {
    let mut running = guest.start(spec).await?;
    while let CommandEvent::Output(..) = running.next().await? {}
    Ok(())
}
