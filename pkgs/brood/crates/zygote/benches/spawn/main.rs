//! Times each way to start a process, from the call to the child's first instruction. It runs natively, as root, and
//! `docs/performance.md` has the method.

mod child;
mod ways;

#[path = "../../src/fork.rs"]
#[allow(dead_code, reason = "no child is waited for")]
mod fork;
#[path = "../../src/jail.rs"]
#[allow(dead_code, reason = "the rest of the jail comes after the child's first instruction")]
mod jail;
#[path = "../../src/networks.rs"]
mod networks;

use anyhow::Result;
use std::hint::black_box;
use std::sync::Barrier;
use std::time::Duration;
use ways::{Way, Ways};

const CROWD: u8 = 50;
const SINGLE_SAMPLES: usize = 101;
const CROWD_SAMPLES: usize = 9;

/// In microseconds for each child. `start` returns when its first call began.
fn median(samples: usize, count: u8, start: impl Fn() -> Result<Duration>) -> Result<f64> {
    let once = |_| {
        let began = start()?;
        let last = child::last_birth(count)?;
        child::release(count)?;
        // Their ends must not fall into the next sample. A network namespace is slow to go.
        std::thread::sleep(Duration::from_millis(if count == 1 { 30 } else { 300 }));
        Ok((last - began).as_secs_f64() * 1e6 / f64::from(count))
    };
    let mut times = (0..samples).map(once).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[samples / 2])
}

fn side_by_side(ways: &Ways, way: Way) -> Result<Duration> {
    let ready = Barrier::new(CROWD.into());
    let call = || {
        ready.wait();
        let began = child::now();
        ways.start(way, 1).map(|()| began)
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..CROWD).map(|_| scope.spawn(call)));
        threads
            .into_iter()
            .try_fold(Duration::MAX, |first, it| Ok(first.min(it.join().expect("none panics")?)))
    })
}

fn main() -> Result<()> {
    let ways = Ways::new(CROWD)?;
    println!("Microseconds for each child, on the wall clock, at the median.\n");
    println!("{:8}{:14}{:>10}{:>14}{:>14}", "parent", "", "singly", "50 at once", "50 in a row");
    for (parent, bytes) in [("small", 0), ("1 GiB", 1 << 30)] {
        let _touched = black_box(vec![1u8; bytes]);
        for way in Way::ALL {
            let in_one = |count| {
                let began = child::now();
                ways.start(way, count).map(|()| began)
            };
            let singly = median(SINGLE_SAMPLES, 1, || in_one(1))?;
            let at_once = median(CROWD_SAMPLES, CROWD, || side_by_side(&ways, way))?;
            let in_a_row = median(CROWD_SAMPLES, CROWD, || in_one(CROWD))?;
            println!("{parent:8}{:14}{singly:10.1}{at_once:14.1}{in_a_row:14.1}", format!("{way:?}"));
        }
    }
    Ok(())
}
