//! Forks, checkpoints and pauses, each of a fresh sandbox that has run Python.

use crate::bench::Bench;
use crate::brood::{Brood, Kept, timed};
use crate::host;
use crate::http::milliseconds_since;
use crate::latency::{PYTHON, TRUE};
use crate::peer::{Peer, Snapshot, Vm};
use crate::report::{Figure, Row};
use anyhow::Result;
use brood_api::{Sandbox, Source};
use serde_json::json;
use std::time::Instant;

pub fn fork(bench: &Bench) -> Result<Vec<Row>> {
    let row = Row::new("fork", "ms", usual_forks(bench)?);
    Ok(vec![row.beside(peer_forks(bench)?).within(0.5).at_most(25.0)])
}

pub fn checkpoint(bench: &Bench) -> Result<Vec<Row>> {
    bench.brood.resize(1, 0)?;
    let brood = Figure::sample(bench.samples(), || {
        let sandbox = used_sandbox(&bench.brood)?;
        let (_, ms) = timed("POST", &sandbox.route("/checkpoints"), &json!({}))?;
        Ok(ms)
    })?;
    Ok(vec![Row::new("checkpoint", "ms", brood).beside(peer_forks(bench)?).within(0.5).at_most(25.0)])
}

/// The same work in a larger guest should cost hardly more to fork.
pub fn fork_large(bench: &Bench) -> Result<Vec<Row>> {
    let usual = usual_forks(bench)?;
    let brood = bench.brood.variant("4gib", json!({"memory_mib": 4096}))?;
    let large = forks(&brood, bench.samples())?;
    Ok(vec![Row::new("fork_large", "ms", large).beside(Some(usual)).within(1.5)])
}

pub fn pause(bench: &Bench) -> Result<Vec<Row>> {
    bench.brood.resize(1, 0)?;
    let mut resumes = Vec::new();
    let pauses = Figure::sample(bench.samples(), || {
        let sandbox = used_sandbox(&bench.brood)?;
        let (_, pause_ms) = timed("POST", &sandbox.route("/pause"), &json!({}))?;
        host::rest();
        let (_, resume_ms) = timed("POST", &sandbox.route("/resume"), &json!({}))?;
        resumes.push(resume_ms);
        Ok(pause_ms)
    })?;
    let peer = bench.of_peer(|peer| Figure::sample(bench.samples(), || peer_pause(peer)))?;
    Ok(vec![
        Row::new("pause", "ms", pauses).beside(peer).within(1.0).at_most(60.0),
        Row::new("resume", "ms", Figure::of(resumes)),
    ])
}

fn used_sandbox(brood: &Brood) -> Result<Kept> {
    let sandbox = brood.keep(Some(Source::Hot), PYTHON)?;
    brood.settle()?;
    host::sync_and_rest();
    Ok(sandbox)
}

fn usual_forks(bench: &Bench) -> Result<Figure> {
    bench.shared.fork.get_or_make(|| forks(&bench.brood, bench.samples()))
}

fn forks(brood: &Brood, samples: usize) -> Result<Figure> {
    brood.resize(1, 0)?;
    Figure::sample(samples, || {
        let parent = used_sandbox(brood)?;
        let (answer, ms) = timed("POST", &parent.route("/fork"), &json!({}))?;
        let [child]: [Sandbox; 1] = serde_json::from_value(answer)?;
        Kept(child).run(TRUE)?;
        Ok(ms)
    })
}

fn used_vm(peer: &Peer) -> Result<Vm> {
    let mut vm = peer.spawned(0)?.restore_and_track_writes(peer.snapshot())?;
    vm.run(PYTHON)?;
    Ok(vm)
}

fn peer_forks(bench: &Bench) -> Result<Option<Figure>> {
    let measure = || bench.of_peer(|peer| Figure::sample(bench.samples(), || peer_fork(peer)));
    bench.shared.peer_fork.get_or_make(measure)
}

/// As with brood, it ends when the parent runs again and the child has confirmed its own identity.
fn peer_fork(peer: &Peer) -> Result<f64> {
    let parent = used_vm(peer)?;
    let blank = peer.spawned_with_no_disk(1)?;
    // The peer can restore only whole memory, so the diff goes over a copy of the template's.
    let snapshot = peer.snapshot().copy_to_memory()?;
    host::sync_and_rest();

    let began = Instant::now();
    parent.pause()?;
    parent.save_diff(&snapshot)?;
    blank.clone_disk_of(&parent)?;
    let mut child = blank.restore(&snapshot)?;
    child.confirm()?;
    parent.resume()?;
    let ms = milliseconds_since(began);

    child.run(TRUE)?;
    Ok(ms)
}

fn peer_pause(peer: &Peer) -> Result<f64> {
    let vm = used_vm(peer)?;
    let snapshot = Snapshot::empty_in(vm.folder())?;
    host::sync_and_rest();

    let began = Instant::now();
    vm.pause()?;
    // This syncs the two files and the guest's disk, but not the files' names.
    vm.save_diff(&snapshot)?;
    snapshot.sync_names()?;
    Ok(milliseconds_since(began))
}
