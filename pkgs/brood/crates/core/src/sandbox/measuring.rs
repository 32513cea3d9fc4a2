//! Taking samples of what sandboxes use. None of this resumes a sandbox, or keeps one from being paused.
//!
//! A worker counts its own CPU time and disk. Only the guest knows its memory, and a guest that has been idle is not
//! asked again, since that cannot have changed.

use super::handle::Handle;
use super::parts::Sandboxes;
use super::samples::{Memory, Sample};
use crate::clock::epoch_ms;
use crate::error::{Error, Result};
use crate::support::kibibytes;
use crate::vm::WorkerClient;
use crate::vm::tasks::GuestTask;
use brood_api::ErrorCode;
use brood_wire::command::Spec;
use brood_wire::task::Task;
use futures_util::future::join_all;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::time::MissedTickBehavior;

pub const INTERVAL: Duration = Duration::from_secs(5);
/// With no earlier look to compare with, the use of the CPU is averaged over this time.
const CPU_WINDOW: Duration = Duration::from_millis(100);
/// A guest counts as idle until it has used this much CPU time. One that only waits takes minutes for it.
const IDLE_CPU: Duration = Duration::from_millis(50);
const MAX_MEMINFO_BYTES: usize = 64 << 10;

/// One look at a worker, which the next one is compared with.
#[derive(Clone, Copy)]
struct Look {
    worker_pid: u32,
    at: Instant,
    cpu: Duration,
    memory: Option<MemoryReading>,
}

/// What a guest said of its memory when it was last asked.
#[derive(Clone, Copy)]
struct MemoryReading {
    memory: Memory,
    /// The worker's CPU time just after the guest answered.
    cpu_after: Duration,
}

impl Look {
    /// Returns the guest's memory, unless the guest has been at work since it was asked.
    fn unchanged_memory(&self, cpu_now: Duration) -> Option<MemoryReading> {
        self.memory.filter(|reading| cpu_now.saturating_sub(reading.cpu_after) < IDLE_CPU)
    }
}

/// Samples a running sandbox, which is from then on sampled at each interval too.
pub async fn sample_now(sandbox: &Handle) -> Result<Sample> {
    let (sample, _) = sandbox.launcher().in_time("measuring the guest", sample(sandbox, None)).await?;
    Ok(sample)
}

pub async fn sample_forever(shared: Arc<Sandboxes>) {
    let mut looks = HashMap::<String, Look>::new();
    let mut rounds = tokio::time::interval(INTERVAL);
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        rounds.tick().await;
        let mut sandboxes = shared.registry.handles(|sandbox| sandbox.is_running());
        sandboxes.retain(is_followed);
        let sample_one = async |sandbox: Handle| {
            let before = looks.get(sandbox.id()).copied();
            let mut look = before;
            // A guest that is being saved or does not answer leaves a gap, and holds up no other.
            if sandbox.is_at_rest()
                && let Ok(Ok((_, new))) = tokio::time::timeout(INTERVAL, sample(&sandbox, before)).await
            {
                look = Some(new);
            }
            Some((sandbox.id().to_owned(), look?))
        };
        let new_looks = join_all(sandboxes.into_iter().map(sample_one)).await;
        looks = new_looks.into_iter().flatten().collect();
    }
}

/// Only E2B's clients can ask for samples, so nothing is spent on a sandbox that they have nothing to do with.
fn is_followed(sandbox: &Handle) -> bool {
    sandbox.profile().ingress.is_some() || sandbox.samples().latest().is_some()
}

/// Takes a sample, and adds it to the sandbox's own.
async fn sample(sandbox: &Handle, before: Option<Look>) -> Result<(Sample, Look)> {
    let worker = sandbox.worker()?;
    let worker_pid = sandbox.sandbox().running()?.worker_pid;
    // A resumed sandbox has a new worker, which counts from 0.
    let before = match before.filter(|look| look.worker_pid == worker_pid) {
        Some(look) => look,
        None => {
            let cpu = worker.usage().await?.cpu;
            let look = Look { worker_pid, cpu, at: Instant::now(), memory: None };
            tokio::time::sleep(CPU_WINDOW).await;
            look
        }
    };
    let cpu = worker.usage().await?.cpu;
    let at = Instant::now();
    let busy_cpus = cpu.saturating_sub(before.cpu).div_duration_f64(at - before.at);
    let reading = match before.unchanged_memory(cpu) {
        Some(known) => known,
        None => {
            let memory = read_memory(worker.clone()).await?;
            // The asking itself must not make the guest look busy the next time.
            let cpu_after = worker.usage().await?.cpu;
            MemoryReading { memory, cpu_after }
        }
    };
    let disk_bytes = worker.disk_bytes().await?;
    let sample = Sample {
        disk_bytes,
        at: epoch_ms() / 1000,
        cpu_percent: (busy_cpus * 100.0 / f64::from(sandbox.profile().shape.vcpus)).min(100.0),
        memory: reading.memory,
    };
    sandbox.samples().add(sample);
    Ok((sample, Look { worker_pid, at, cpu, memory: Some(reading) }))
}

async fn read_memory(worker: WorkerClient) -> Result<Memory> {
    let task = Some(Task::Read("/proc/meminfo".into()));
    let spec = Spec { task, workdir: "/".into(), ..Spec::default() };
    let mut reading = GuestTask::start(worker, spec).await?.opened().await?;
    let mut text = Vec::new();
    while text.len() < MAX_MEMINFO_BYTES
        && let Some(chunk) = reading.next().await?
    {
        text.extend(chunk);
    }
    let field = |name| match kibibytes(&String::from_utf8_lossy(&text), name) {
        Ok(count) => Ok(count.saturating_mul(1024)),
        Err(_) => Err(Error::new(ErrorCode::GuestFailed, format!("the guest's /proc/meminfo lacks {name}"))),
    };
    let total = field("MemTotal:")?;
    let available = field("MemAvailable:")?;
    let cached = field("Cached:")?;
    Ok(Memory { total, used: total.saturating_sub(available), cached })
}

#[test]
fn a_guest_is_asked_again_only_once_it_has_been_at_work() {
    let asked = Duration::from_secs(7);
    let reading = MemoryReading { memory: Memory::default(), cpu_after: asked };
    let look = Look { worker_pid: 1, at: Instant::now(), cpu: asked, memory: Some(reading) };
    let idle = asked + IDLE_CPU / 2;
    let later_look = Look { cpu: idle, memory: look.unchanged_memory(idle), ..look };
    assert!(later_look.memory.is_some());
    // A little work at a time adds up.
    assert!(later_look.unchanged_memory(idle + IDLE_CPU / 2).is_none());
}
