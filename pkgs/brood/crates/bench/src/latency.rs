//! From a request to the result of a command in a fresh sandbox, on an idle host.

use crate::bench::Bench;
use crate::host::{self, Counters};
use crate::http::milliseconds_since;
use crate::peer::{Peer, Vm};
use crate::report::{Figure, Row};
use anyhow::Result;
use brood_api::Source;
use std::time::Instant;

pub const TRUE: &[&str] = &["true"];
pub const PYTHON: &[&str] = &["python3", "-c", "print(1)"];
const PERL: &[&str] = &["perl", "-e", "1"];

/// What the peer has left to do before the command, once the clock runs.
#[derive(Clone, Copy)]
pub enum PeerStart {
    /// Nothing: its guest is restored, rehearsed and running.
    Pool,
    /// Its process waits for a snapshot.
    Restore,
    SpawnAndRestore,
    /// Its process has all its settings.
    Boot,
}

pub fn hot(bench: &Bench) -> Result<Vec<Row>> {
    Ok(vec![Row::new("hot", "ms", hot_true(bench)?).beside(peer_true(bench)?).within(0.1)])
}

pub fn rival_pool(bench: &Bench) -> Result<Vec<Row>> {
    let brood = hot_true(bench)?;
    let peer = of_peer(bench, PeerStart::Pool, TRUE)?;
    Ok(vec![Row::new("rival_pool", "ms", brood).beside(peer).within(0.8)])
}

/// A further command in a sandbox that runs already.
pub fn floor(bench: &Bench) -> Result<Vec<Row>> {
    let hot = hot_true(bench)?;
    bench.brood.resize(1, 0)?;
    let sandbox = bench.brood.keep(Some(Source::Hot), TRUE)?;
    bench.brood.resize(0, 0)?;
    let floor = Figure::sample_with_counters(bench.samples(), || {
        host::rest();
        let before = sandbox.counters()?;
        let (_, ms) = sandbox.run(TRUE)?;
        Ok((ms, sandbox.counters()?.since(before)))
    })?;
    drop(sandbox);
    let peer = bench.of_peer(|peer| {
        let mut vm = peer.running(0, TRUE)?;
        Figure::sample_with_counters(bench.samples(), || time_running(&mut vm, |vm| vm.run(TRUE)))
    })?;
    Ok(vec![
        Row::new("floor", "ms", floor.clone()).beside(peer),
        Row::new("hot_vs_floor", "ms", hot).beside(Some(floor)),
    ])
}

pub fn parked(bench: &Bench) -> Result<Vec<Row>> {
    let brood = bench.brood.runs(Source::Parked, TRUE, bench.samples())?;
    Ok(vec![Row::new("parked", "ms", brood).beside(peer_true(bench)?).within(0.25)])
}

pub fn restore(bench: &Bench) -> Result<Vec<Row>> {
    let brood = bench.brood.runs(Source::Restore, TRUE, bench.samples())?;
    let peer = of_peer(bench, PeerStart::Restore, TRUE)?;
    Ok(vec![Row::new("restore", "ms", brood).beside(peer).within(0.5)])
}

pub fn python(bench: &Bench) -> Result<Vec<Row>> {
    let brood = bench.brood.runs(Source::Hot, PYTHON, bench.samples())?;
    let peer = of_peer(bench, PeerStart::SpawnAndRestore, PYTHON)?;
    Ok(vec![Row::new("python", "ms", brood).beside(peer).within(0.65)])
}

pub fn unrehearsed(bench: &Bench) -> Result<Vec<Row>> {
    let brood = bench.brood.runs(Source::Hot, PERL, bench.samples())?;
    let peer = of_peer(bench, PeerStart::SpawnAndRestore, PERL)?;
    Ok(vec![Row::new("unrehearsed", "ms", brood).beside(peer).within(0.35)])
}

pub fn cold(bench: &Bench) -> Result<Vec<Row>> {
    let brood = bench.brood.runs(Source::Cold, TRUE, bench.samples())?;
    let peer = of_peer(bench, PeerStart::Boot, TRUE)?;
    Ok(vec![Row::new("cold", "ms", brood).beside(peer)])
}

fn hot_true(bench: &Bench) -> Result<Figure> {
    bench.shared.hot.get_or_make(|| bench.brood.runs(Source::Hot, TRUE, bench.samples()))
}

fn peer_true(bench: &Bench) -> Result<Option<Figure>> {
    bench.shared.peer_spawn_and_restore.get_or_make(|| of_peer(bench, PeerStart::SpawnAndRestore, TRUE))
}

fn of_peer(bench: &Bench, start: PeerStart, argv: &[&str]) -> Result<Option<Figure>> {
    bench.of_peer(|peer| peer_runs(peer, start, argv, bench.samples()))
}

/// Each run has a fresh VM.
pub fn peer_runs(peer: &Peer, start: PeerStart, argv: &[&str], samples: usize) -> Result<Figure> {
    Figure::sample_with_counters(samples, || match start {
        PeerStart::Pool => time_running(&mut peer.member(0)?, |vm| vm.lease_and_run(argv)),
        PeerStart::Restore => {
            let vm = peer.spawned(0)?;
            time_new(argv, || vm.restore(peer.snapshot()))
        }
        PeerStart::SpawnAndRestore => {
            let place = peer.place(0)?;
            peer.beside_taps(|| time_new(argv, || place.spawn()?.restore(peer.snapshot())))
        }
        PeerStart::Boot => {
            let vm = peer.ready_to_boot()?;
            time_new(argv, || vm.boot())
        }
    })
}

fn time_new(argv: &[&str], start: impl FnOnce() -> Result<Vm>) -> Result<(f64, Counters)> {
    host::rest();
    let began = Instant::now();
    let mut vm = start()?;
    vm.run(argv)?;
    let ms = milliseconds_since(began);
    Ok((ms, vm.counters()?))
}

fn time_running(vm: &mut Vm, run: impl FnOnce(&mut Vm) -> Result<String>) -> Result<(f64, Counters)> {
    host::rest();
    let before = vm.counters()?;
    let began = Instant::now();
    run(vm)?;
    let ms = milliseconds_since(began);
    Ok((ms, vm.counters()?.since(before)))
}
