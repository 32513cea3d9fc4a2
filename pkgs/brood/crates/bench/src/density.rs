//! What many sandboxes cost while they do nothing.

use crate::bench::Bench;
use crate::brood::{self, Kept};
use crate::host::{self, cpu_ms, mebibytes};
use crate::latency::{PYTHON, TRUE};
use crate::peer::MOST;
use crate::report::Row;
use anyhow::Result;
use brood_api::{Host, Source};
use serde_json::Value;
use std::thread::sleep;
use std::time::{Duration, Instant};

const IDLE_MEMBERS: u8 = 20;
/// Several rounds of probes.
const IDLE_TIME: Duration = Duration::from_mins(1);
const CROWDS: [u16; 3] = [50, 200, 500];

/// Guests hand back freed memory a few seconds late. What a RAM disk holds would be on a real disk elsewhere.
fn free_mib() -> Result<f64> {
    sleep(Duration::from_secs(10));
    rustix::fs::sync();
    Ok(mebibytes("/proc/meminfo", "MemFree:")? + host::ram_disks_mib()?)
}

/// The first one also brings in what all of them share, and is not counted.
fn memory_of_each<T>(start: impl Fn(usize) -> Result<T>) -> Result<(f64, Vec<T>)> {
    let mut all = vec![start(0)?];
    let before = free_mib()?;
    for index in 1..MOST {
        all.push(start(index)?);
    }
    Ok(((before - free_mib()?) / f64::from(u8::try_from(MOST - 1)?), all))
}

pub fn memory(bench: &Bench) -> Result<Vec<Row>> {
    bench.brood.resize(1, 0)?;
    let (brood, _) =
        memory_of_each(|_| bench.brood.settle().and_then(|()| bench.brood.keep(Some(Source::Hot), PYTHON)))?;
    let peer = bench.of_peer(|peer| {
        let (each, mut all) = memory_of_each(|index| peer.running(index, PYTHON))?;
        all.iter_mut().for_each(|vm| vm.kill());
        Ok(each)
    })?;
    Ok(vec![Row::new("memory", "MiB", brood).beside(peer).within(0.9)])
}

/// The daemon's time counts too, since it does the probing.
pub fn idle(bench: &Bench) -> Result<Vec<Row>> {
    let share = |hot, parked| {
        bench.brood.resize(hot, parked)?;
        sleep(IDLE_TIME / 4);
        let members = bench.brood.pool()?.into_iter().flat_map(|pool| pool.members);
        let pids: Vec<_> = members.map(|it| it.worker_pid).chain([brood::daemon_pid()?]).collect();
        let spent = || pids.iter().map(|pid| cpu_ms(*pid)).sum::<Result<f64>>();
        let before = spent()?;
        let began = Instant::now();
        sleep(IDLE_TIME);
        anyhow::Ok((spent()? - before) / began.elapsed().as_secs_f64() / 10.0 / f64::from(IDLE_MEMBERS))
    };
    Ok(vec![
        Row::new("idle_cpu", "%", share(IDLE_MEMBERS.into(), 0)?).at_most(0.05),
        Row::new("idle_cpu_parked", "%", share(0, IDLE_MEMBERS.into())?).at_most(0.01),
    ])
}

/// Each row is compared with its like among the fewest sandboxes, and may grow as their number does.
pub fn growth(bench: &Bench) -> Result<Vec<Row>> {
    let mut crowd = Vec::<Kept>::new();
    let mut rows = Vec::<Row>::new();
    let daemon = brood::daemon_pid()?;
    let host: Host = serde_json::from_value(brood::call("GET", "/v1/host", &Value::Null)?)?;
    let each_mib = u64::from(bench.brood.template.memory_mib) * 9 / 8;
    bench.brood.resize(1, 0)?;
    for count in CROWDS {
        if u64::from(count + 2) * each_mib > host.capacity.memory_budget_mib {
            println!("skipped: {count} sandboxes, for which the host has no room; raise memory_overcommit");
            break;
        }
        while crowd.len() < count.into() {
            crowd.push(bench.brood.keep(None, TRUE)?);
        }
        sleep(Duration::from_secs(10));
        let before = cpu_ms(daemon)?;
        let hot = bench.brood.runs(Source::Hot, TRUE, bench.samples())?;
        host::rest();
        let cpu = (cpu_ms(daemon)? - before) / f64::from(u32::try_from(bench.samples() + 1)?);
        let memory = mebibytes(&format!("/proc/{daemon}/status"), "RssAnon:")?;
        let figures = [("hot", "ms", hot), ("cpu", "ms", cpu.into()), ("memory", "MiB", memory.into())];
        for (index, (name, unit, figure)) in figures.into_iter().enumerate() {
            let row = Row::new(format!("growth_{name}_{count}"), unit, figure);
            rows.push(match rows.get(index) {
                Some(first) => row.beside(Some(first.brood.clone())).within(f64::from(count / CROWDS[0])),
                None => row,
            });
        }
    }
    Ok(rows)
}
