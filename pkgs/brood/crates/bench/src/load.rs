//! Many requests: at a steady rate, as fast as they are served, and all at once.

use crate::bench::Bench;
use crate::brood::{self, Brood, succeeded};
use crate::host;
use crate::http::{self, milliseconds, milliseconds_since};
use crate::latency::TRUE;
use crate::peer::{Peer, Vm};
use crate::report::{Figure, Row};
use anyhow::{Context, Result, anyhow};
use brood_api::Source;
use std::io::Write;
use std::sync::{Barrier, Mutex, mpsc};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, Instant};

/// The hot members of a pool under load.
const MEMBERS: usize = 4;
/// Requests a second, on average. It is well under what one CPU sustains.
const STEADY_RATE: f64 = 15.0;
const CLIENTS: u8 = 4;
const RUNS_OF_EACH: u8 = 50;
const BURST: usize = 50;
/// How long a request waits for the peer's pool, whose refills may have failed.
const REFILL_PATIENCE: Duration = Duration::from_mins(1);

/// The latency of requests that come at random, whether or not the earlier ones have been answered.
pub fn steady(bench: &Bench) -> Result<Vec<Row>> {
    let arrivals = arrivals(bench.samples());
    let brood = brood_steady(&bench.brood, &arrivals)?;
    let peer = bench.of_peer(|peer| peer_steady(peer, &arrivals))?;
    Ok(vec![Row::new("steady", "ms", brood).beside(peer)])
}

/// A Poisson process, which is the same in each run.
fn arrivals(count: usize) -> Vec<Duration> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut seconds = 0.0;
    let next = |_| {
        seconds += -(1.0 - random.f64()).ln() / STEADY_RATE;
        Duration::from_secs_f64(seconds)
    };
    (0..count).map(next).collect()
}

/// Calls `request` at each arrival, in a thread of its own. It returns when its answer came, and its time counts
/// from when it was due, so a client that the load has delayed hides nothing.
fn open_loop(arrivals: &[Duration], request: impl Fn() -> Result<Instant> + Sync) -> Result<Figure> {
    // By then all the threads are there.
    let start = Instant::now() + Duration::from_secs(1);
    let client = |due: Instant| {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        Ok(milliseconds(due, request()?))
    };
    let times = thread::scope(|scope| {
        join_all(arrivals.iter().map(|arrival| scope.spawn(|| client(start + *arrival))).collect())
    });
    Ok(Figure::of(times?))
}

fn brood_steady(brood: &Brood, arrivals: &[Duration]) -> Result<Figure> {
    brood.resize(MEMBERS, 0)?;
    let order = brood.order(None, TRUE);
    let idle_connections = Mutex::new(vec![brood::connect()?]);
    let idle_connections = || idle_connections.lock().expect("nothing panics under the lock");
    open_loop(arrivals, || {
        let idle = idle_connections().pop();
        let socket = idle.map_or_else(brood::connect, Ok)?;
        let (answer, _) = http::call(&socket, "POST", "/v1/run", &order)?;
        let answered = Instant::now();
        idle_connections().push(socket);
        succeeded(answer)?;
        Ok(answered)
    })
}

/// After its answer, each request ends its VM and puts a new one with the same tap into the pool.
fn peer_steady(peer: &Peer, arrivals: &[Duration]) -> Result<Figure> {
    let (to_pool, pool) = mpsc::channel();
    let refill = |tap| to_pool.send((tap, peer.member(tap)?)).map_err(|_| anyhow!("the pool has gone"));
    (0..MEMBERS).try_for_each(refill)?;
    let pool = Mutex::new(pool);
    open_loop(arrivals, || {
        let member = pool.lock().expect("nothing panics under the lock").recv_timeout(REFILL_PATIENCE);
        let (tap, mut vm) = member.context("the peer's pool stayed empty")?;
        vm.lease_and_run(TRUE)?;
        let answered = Instant::now();
        drop(vm);
        refill(tap)?;
        Ok(answered)
    })
}

/// Runs a second, up to when the pool is full again.
pub fn sustained(bench: &Bench) -> Result<Vec<Row>> {
    bench.brood.resize(MEMBERS, 0)?;
    let order = bench.brood.order(None, TRUE);
    let client = || {
        let socket = brood::connect()?;
        for _ in 0..RUNS_OF_EACH {
            let (answer, _) = http::call(&socket, "POST", "/v1/run", &order)?;
            succeeded(answer)?;
        }
        Ok(())
    };
    let began = Instant::now();
    thread::scope(|scope| join_all((0..CLIENTS).map(|_| scope.spawn(client)).collect()))?;
    while !bench.brood.is_full()? {
        thread::sleep(Duration::from_millis(5));
    }
    let seconds = milliseconds_since(began) / 1000.0;
    let runs = f64::from(CLIENTS) * f64::from(RUNS_OF_EACH);
    Ok(vec![Row::new("sustained", "1/s", runs / seconds).at_least(80.0)])
}

pub fn burst_hot(bench: &Bench) -> Result<Vec<Row>> {
    bench.brood.resize(BURST, 0)?;
    let brood = Figure::sample(bench.few_samples(), || burst(&bench.brood, Source::Hot))?;
    Ok(vec![Row::new("burst_hot", "ms", brood).beside(peer_bursts(bench)?).within(0.25)])
}

pub fn burst_empty(bench: &Bench) -> Result<Vec<Row>> {
    bench.brood.resize(0, 0)?;
    let brood = Figure::sample(bench.few_samples(), || burst(&bench.brood, Source::Restore))?;
    Ok(vec![Row::new("burst_empty", "ms", brood).beside(peer_bursts(bench)?).within(0.6)])
}

/// The time until the last answer.
fn burst(brood: &Brood, rung: Source) -> Result<f64> {
    brood.settle()?;
    let request = http::request("POST", "/v1/run", &brood.order(Some(rung), TRUE));
    let sockets = (0..BURST).map(|_| brood::connect()).collect::<Result<Vec<_>>>()?;
    host::rest();
    let began = Instant::now();
    for mut socket in &sockets {
        socket.write_all(&request)?;
    }
    let answers = sockets.iter().map(http::receive).collect::<Result<Vec<_>>>()?;
    let ms = milliseconds_since(began);
    for (body, _) in answers {
        succeeded(http::parse(&body)?)?;
    }
    Ok(ms)
}

fn peer_bursts(bench: &Bench) -> Result<Option<Figure>> {
    let measure = || bench.of_peer(|peer| Figure::sample(bench.few_samples(), || peer_burst(peer)));
    bench.shared.peer_burst.get_or_make(measure)
}

/// A thread for each VM is ready beforehand, and spawns it. No VM is torn down until the last has answered.
fn peer_burst(peer: &Peer) -> Result<f64> {
    let places = (0..BURST).map(|tap| peer.place(tap)).collect::<Result<Vec<_>>>()?;
    let start = Barrier::new(BURST + 1);
    let (began, results) = peer.beside_taps(|| {
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for place in places {
                threads.push(scope.spawn(|| {
                    start.wait();
                    let mut vm = place.spawn()?.restore(peer.snapshot())?;
                    vm.run(TRUE)?;
                    Ok((Instant::now(), vm))
                }));
            }
            host::rest();
            let began = Instant::now();
            start.wait();
            Ok((began, join_all(threads)?))
        })
    })?;
    let (answered, mut vms): (Vec<Instant>, Vec<Vm>) = results.into_iter().unzip();
    vms.iter_mut().for_each(Vm::kill);
    Ok(milliseconds(began, answered.into_iter().max().context("no results")?))
}

fn join_all<T>(threads: Vec<ScopedJoinHandle<Result<T>>>) -> Result<Vec<T>> {
    threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?).collect()
}

#[test]
fn requests_arrive_at_the_stated_rate_and_not_evenly() {
    let arrivals = arrivals(10_000);
    let rate = 10_000.0 / arrivals[9_999].as_secs_f64();
    assert!((rate - STEADY_RATE).abs() < 0.5, "{rate}");

    // In a Poisson process, 63% of the gaps are shorter than their mean.
    let mean = Duration::from_secs_f64(1.0 / STEADY_RATE);
    let short_gaps = arrivals.windows(2).filter(|pair| pair[1] - pair[0] < mean).count();
    assert!((6_100..6_500).contains(&short_gaps), "{short_gaps}");
}
