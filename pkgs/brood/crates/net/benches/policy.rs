//! Times one change of policy among 10 guests and among 2,000, and prints the samples as JSON. It takes root.
//!
//! Each crowd has a real `brood-net` of its own, and the clock runs from the request on its socket to the reply. Every
//! guest has its own lists and limit, and a connection. The two crowds take turns, so other load weighs on both alike.
//! An argument names another build of `brood-net` to time.

#[expect(dead_code, reason = "the tests use the rest")]
#[path = "../tests/kernel/host.rs"]
mod host;
#[path = "../tests/kernel/probe.rs"]
mod probe;

use brood_wire::net::Network;
use host::{Guest, Host};
use rustix::process::{Resource, getrlimit, setrlimit};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

const FEW: usize = 10;
const MANY: usize = 2000;
const SAMPLES: usize = 500;
/// Lets the work that follows a reply end, so that each sample is of one change alone.
const REST: Duration = Duration::from_millis(40);
const ALWAYS_ALLOWED: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 1);

struct Crowd {
    host: Host,
    guests: Vec<Guest>,
    milliseconds: Vec<f64>,
}

impl Crowd {
    fn gather(program: &Path, size: usize) -> Self {
        let host = Host::start(program);
        let guests = Vec::from_iter((0..size).map(|index| host.attach(&format!("guest{index}"))));
        // Several at once, since a build whose changes are slow takes minutes otherwise.
        let numbered = Vec::from_iter(guests.iter().enumerate());
        std::thread::scope(|scope| {
            for chunk in numbered.chunks(16) {
                scope
                    .spawn(|| chunk.iter().for_each(|&(index, guest)| host.set_policy(guest, policy(index))));
            }
        });
        for (guest, port) in guests.iter().zip(10_000..) {
            assert!(probe::reaches(guest, port, ALWAYS_ALLOWED));
        }
        Self { host, guests, milliseconds: Vec::new() }
    }

    fn change_one(&mut self, sample: usize) {
        let index = sample * 7 % self.guests.len();
        let network = policy(MANY + sample);
        let began = Instant::now();
        self.host.set_policy(&self.guests[index], network);
        self.milliseconds.push(began.elapsed().as_secs_f64() * 1e3);
        std::thread::sleep(REST);
    }

    /// Of the service's threads. That has the work after each reply, and leaves out any program that they run.
    fn cpu_milliseconds(&self) -> f64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.host.pid())).unwrap();
        let nanoseconds = threads.map(|thread| {
            let figures = std::fs::read_to_string(thread.unwrap().path().join("schedstat")).unwrap();
            figures.split(' ').next().unwrap().parse::<f64>().unwrap()
        });
        nanoseconds.sum::<f64>() / 1e6
    }

    fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.milliseconds.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() * percent).div_ceil(100) - 1]
    }
}

/// No two serial numbers give the same lists or limit, and each change both opens and closes addresses.
fn policy(serial: usize) -> Network {
    let range = format!("{}.{}", 20 + serial / 256, serial % 256);
    Network {
        enabled: true,
        allow: vec![ALWAYS_ALLOWED.to_string(), format!("{range}.0.0/18"), format!("{range}.200.7")],
        deny: vec![format!("{range}.9.0/24")],
        mbit_per_second: None,
        connections: Some(u32::try_from(100 + serial).unwrap()),
    }
}

fn main() {
    let named = std::env::args().skip(1).find(|it| it != "--bench");
    let program = PathBuf::from(named.unwrap_or(env!("CARGO_BIN_EXE_brood-net").into()));
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();

    let mut crowds = [FEW, MANY].map(|size| Crowd::gather(&program, size));
    let cpu_before = crowds.each_ref().map(Crowd::cpu_milliseconds);
    for sample in 0..SAMPLES {
        crowds.iter_mut().for_each(|crowd| crowd.change_one(sample));
    }
    let [few_cpu, many_cpu] =
        [0, 1].map(|at| (crowds[at].cpu_milliseconds() - cpu_before[at]) / SAMPLES as f64);

    let [few, many] = &crowds;
    for percent in [50, 99] {
        let [few, many] = [few, many].map(|crowd| crowd.percentile(percent));
        eprintln!("p{percent}: {few:.3} ms among {FEW}, {many:.3} ms among {MANY}, {:.2} times", many / few);
    }
    eprintln!("CPU time for each change: {few_cpu:.3} ms among {FEW}, {many_cpu:.3} ms among {MANY}");
    let report = serde_json::json!({
        "few_ms": few.milliseconds,
        "many_ms": many.milliseconds,
        "few_cpu_ms": few_cpu,
        "many_cpu_ms": many_cpu,
    });
    println!("{report}");
}
