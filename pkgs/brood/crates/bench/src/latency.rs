//! From a request to the result of a command in a fresh sandbox.

use crate::bench::Bench;
use crate::brood::{self, succeeded};
use crate::host::{self, Counters};
use crate::http::{self, milliseconds};
use crate::peer::{Peer, Vm};
use crate::report::{Figure, Row};
use anyhow::{Context, Result, anyhow};
use brood_wire::command::REHEARSAL;
use std::io::Write;
use std::sync::Barrier;
use std::time::Instant;

pub const TRUE: &[&str] = &["true"];
pub const PYTHON: &[&str] = &["python3", "-c", "print(1)"];
const PERL: &[&str] = &["perl", "-e", "1"];
const BURST: usize = 50;

/// `once` gives a time and what the VM did in it.
pub fn sample(count: usize, mut once: impl FnMut() -> Result<(f64, Counters)>) -> Result<Figure> {
    let samples = (0..count).map(|_| once()).collect::<Result<Vec<_>>>()?;
    Ok(Figure::of(samples.iter().map(|(ms, _)| *ms).collect()).with(samples.last().context("no samples")?.1))
}

/// Times `start` and then the command, on an idle host.
fn time_peer(peer: &Peer, argv: &[&str], start: impl FnOnce() -> Result<Vm>) -> Result<(f64, Counters)> {
    host::rest();
    peer.beside_taps(|| {
        let began = Instant::now();
        let mut vm = start()?;
        vm.run(argv)?;
        Ok((milliseconds(began, Instant::now()), vm.counters()?))
    })
}

fn peer_restores(bench: &Bench, argv: &[&str]) -> Result<Option<Figure>> {
    bench.of_peer(|peer| {
        sample(bench.samples, || {
            let place = peer.place(0)?;
            time_peer(peer, argv, || place.restore())
        })
    })
}

fn time_further(vm: &mut Vm, before: impl FnOnce(&mut Vm) -> Result<()>) -> Result<(f64, Counters)> {
    host::rest();
    let counters = vm.counters()?;
    let began = Instant::now();
    before(vm)?;
    vm.run(TRUE)?;
    Ok((milliseconds(began, Instant::now()), vm.counters()?.since(counters)))
}

pub fn warm(bench: &Bench) -> Result<Vec<Row>> {
    let brood = &bench.brood;
    let samples = bench.samples;
    brood.resize(1, 1)?;
    let hot = brood.runs("hot", TRUE, samples)?;
    let parked = brood.runs("parked", TRUE, samples)?;
    let python = brood.runs("hot", PYTHON, samples)?;
    let perl = brood.runs("hot", PERL, samples)?;
    brood.settle()?;
    let running = brood.keep(Some("hot"), TRUE)?;
    brood.resize(0, 0)?;
    let floor = sample(samples, || {
        host::rest();
        let before = running.counters()?;
        Ok((running.run(TRUE)?.1, running.counters()?.since(before)))
    })?;
    drop(running);
    let restore = brood.runs("restore", TRUE, samples)?;

    let peer = peer_restores(bench, TRUE)?;
    let peer_floor = bench.of_peer(|peer| {
        let mut vm = peer.running(0, TRUE)?;
        sample(samples, || time_further(&mut vm, |_| Ok(())))
    })?;
    let peer_pool = bench.of_peer(|peer| {
        sample(samples, || {
            let mut vm = peer.running(0, REHEARSAL)?;
            vm.pause().and_then(|()| time_further(&mut vm, Vm::resume))
        })
    })?;
    let row = |key, figure: &Figure| Row::new(key, "ms", figure.clone());
    Ok(vec![
        row("hot", &hot).beside(peer.clone()).within(0.2),
        row("hot_vs_floor", &hot).beside(Some(floor.clone())).within(1.3),
        row("floor", &floor).beside(peer_floor).within(1.1),
        row("parked", &parked).beside(peer.clone()).within(0.25),
        row("restore", &restore).beside(peer).within(0.5),
        row("python", &python).beside(peer_restores(bench, PYTHON)?).within(0.5),
        row("unrehearsed", &perl).beside(peer_restores(bench, PERL)?).within(0.6),
        row("rival_pool", &parked).beside(peer_pool),
    ])
}

pub fn cold(bench: &Bench) -> Result<Vec<Row>> {
    bench.brood.resize(0, 0)?;
    let brood = bench.brood.runs("cold", TRUE, bench.samples)?;
    let peer = bench.of_peer(|peer| {
        sample(bench.samples, || {
            let place = peer.place_to_boot()?;
            time_peer(peer, TRUE, || place.boot())
        })
    })?;
    Ok(vec![Row::new("cold", "ms", brood).beside(peer).within(0.9).at_most(25.0)])
}

pub fn bursts(bench: &Bench) -> Result<Vec<Row>> {
    let repeat = |once: &dyn Fn() -> Result<f64>| {
        (0..bench.few_samples()).map(|_| once()).collect::<Result<_>>().map(Figure::of)
    };
    let peer = bench.of_peer(|peer| repeat(&|| peer_burst(peer)))?;
    let row = |key, members, rung, ratio| {
        bench.brood.resize(members, 0)?;
        anyhow::Ok(Row::new(key, "ms", repeat(&|| burst(bench, rung))?).beside(peer.clone()).within(ratio))
    };
    Ok(vec![row("burst_hot", BURST, "hot", 0.25)?, row("burst_empty", 0, "restore", 0.6)?])
}

fn burst(bench: &Bench, rung: &str) -> Result<f64> {
    bench.brood.settle()?;
    let request = http::request("POST", "/v1/run", &bench.brood.order(Some(rung), TRUE));
    let sockets = (0..BURST).map(|_| brood::connect()).collect::<Result<Vec<_>>>()?;
    host::rest();
    let began = Instant::now();
    sockets.iter().try_for_each(|mut socket| socket.write_all(&request))?;
    let answers = sockets.iter().map(http::receive).collect::<Result<Vec<_>>>()?;
    answers.iter().try_for_each(|(body, _)| succeeded(http::parse(body)?).map(drop))?;
    Ok(milliseconds(began, answers.last().context("no answers")?.1))
}

/// A thread for each VM, ready beforehand. No VM is torn down until the last has answered.
fn peer_burst(peer: &Peer) -> Result<f64> {
    let places = (0..BURST).map(|index| peer.place(index)).collect::<Result<Vec<_>>>()?;
    let start = &Barrier::new(BURST + 1);
    peer.beside_taps(|| {
        std::thread::scope(|scope| {
            let threads = Vec::from_iter(places.into_iter().map(|place| {
                scope.spawn(|| {
                    start.wait();
                    let mut vm = place.restore()?;
                    vm.run(TRUE).map(|_| (Instant::now(), vm))
                })
            }));
            host::rest();
            let began = Instant::now();
            start.wait();
            let results =
                threads.into_iter().map(|it| it.join().map_err(|_| anyhow!("a thread panicked"))?);
            let mut results = results.collect::<Result<Vec<_>>>()?;
            results.iter_mut().for_each(|(_, vm)| vm.kill());
            Ok(milliseconds(began, results.iter().map(|(ended, _)| *ended).max().context("no results")?))
        })
    })
}
