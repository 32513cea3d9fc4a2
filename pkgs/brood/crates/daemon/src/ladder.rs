//! One create, from admission down the ladder to a leased VM.

use crate::capacity::{Promise, scale};
use crate::defaults::{Defaults, check_env};
use crate::error::{bad_request, code_of, refuse};
use crate::label::{Key, Label, Purpose, Record};
use crate::launcher::Launcher;
use crate::pools::{Pools, Refill};
use crate::snapshots;
use crate::template::Template;
use crate::worker::Worker;
use crate::zygote::Urgency;
use anyhow::{Context, Result};
use brood_pool::Reap;
use brood_proto::api::{CreateSandbox, ErrorCode, Sandbox, SandboxState, Source, Timings};
use brood_proto::limits;
use brood_proto::worker::{Call, Lease, Phases};
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub struct Order {
    pub template: Arc<Template>,
    pub request: CreateSandbox,
    pub purpose: Purpose,
    pub key: Option<Key>,
    pub arrival: Instant,
}

pub struct Leased {
    pub worker: Worker,
    pub record: Record,
    pub defaults: Defaults,
    pub promise: Promise,
}

/// Dropping it does all that can wait until after the reply: the refill, and a missing snapshot.
pub struct Afterwards {
    _refill: Refill,
    snapshot: Option<(Arc<Launcher>, Arc<Template>)>,
}

impl Drop for Afterwards {
    fn drop(&mut self) {
        if let Some((launcher, template)) = self.snapshot.take() {
            snapshots::ensure_in_background(launcher, template);
        }
    }
}

struct Descent<'a> {
    launcher: &'a Launcher,
    pools: &'a Arc<Pools>,
    order: &'a Order,
    defaults: &'a Defaults,
    warning: Option<String>,
}

pub async fn lease(
    launcher: &Arc<Launcher>,
    pools: &Arc<Pools>,
    order: &Order,
) -> Result<(Leased, Afterwards)> {
    let Order { template, request, .. } = order;
    check_env(&request.env)?;
    let timeout = request.timeout_ms.map_or(Ok(()), limits::timeout);
    timeout
        .and(limits::metadata(&request.metadata))
        .and(limits::sandbox(&request.limits))
        .map_err(bad_request)?;
    let defaults = template.defaults.with_env(&request.env);
    let descend = async {
        let promise = launcher.capacity.admit_sandbox(template.spec.shape)?;
        let refill = pools.note_request(template);
        anyhow::Ok((
            promise,
            refill,
            Descent { launcher, pools, order, defaults: &defaults, warning: None }.run().await?,
        ))
    };
    let (promise, _refill, (worker, record)) = (descend.await)
        .with_context(|| format!("cannot create a sandbox of {}", template.name))
        .inspect_err(|error| launcher.events.create_failed(&template.name, error))?;
    let snapshot = (record.sandbox.source == Source::Cold).then(|| (launcher.clone(), template.clone()));
    Ok((Leased { worker, record, defaults, promise }, Afterwards { _refill, snapshot }))
}

impl Descent<'_> {
    /// Takes the highest rung that is ready, and never waits for a higher one.
    async fn run(mut self) -> Result<(Worker, Record)> {
        if let Some(source) = self.order.request.source {
            let Some(leased) = self.try_rung(source).await? else {
                refuse!(NotReady, "the rung {source} has nothing ready");
            };
            return Ok(leased);
        }
        for source in [Source::Hot, Source::Parked, Source::Restore] {
            match self.try_rung(source).await {
                Ok(Some(leased)) => return Ok(leased),
                Ok(None) => {}
                Err(_) if source != Source::Restore => {}
                // A boot needs these as much as a restore does.
                Err(error) if matches!(code_of(&error), ErrorCode::KvmUnusable | ErrorCode::BadImage) => {
                    return Err(error);
                }
                Err(error) => self.warning = Some(format!("{error:#}")),
            }
        }
        self.try_rung(Source::Cold).await?.context("the cold rung is always ready")
    }

    /// `None` if the rung has nothing ready.
    async fn try_rung(&self, source: Source) -> Result<Option<(Worker, Record)>> {
        let (launcher, template) = (self.launcher, &*self.order.template);
        if let Source::Hot | Source::Parked = source {
            let Some(worker) = self.pools.take(template, source) else { return Ok(None) };
            let record = launcher
                .in_probe_time(self.hand_over(&worker, source, Duration::ZERO, Phases::default()))
                .await;
            let reaped = |error: &anyhow::Error| {
                let why = if worker.ending().is_some() { Reap::Died } else { Reap::Unresponsive };
                launcher.events.reaped(
                    &template.name,
                    &worker.id,
                    why,
                    Some(&format!("at its hand-out, {error:#}")),
                );
            };
            let record = record.inspect_err(reaped)?;
            return Ok(Some((worker, record)));
        }
        if source == Source::Restore && !template.snapshot.exists() {
            return Ok(None);
        }
        let _ahead = self.pools.go_ahead_of_refills();
        let (worker, setup) = self.blank(source).await?;
        let launch = match source {
            Source::Restore => launcher.restore(&worker, template, false).await?,
            _ => launcher.boot(&worker, template).await?.0,
        };
        let record = launcher
            .in_time("handing over the guest", self.hand_over(&worker, source, setup, launch))
            .await?;
        Ok(Some((worker, record)))
    }

    /// One that waited must show that it still answers, or its snapshot would get the blame.
    async fn blank(&self, source: Source) -> Result<(Worker, Duration)> {
        if let Some(worker) = self.pools.take(&self.order.template, source)
            && self.launcher.in_probe_time(worker.console()).await.is_ok()
        {
            return Ok((worker, Duration::ZERO));
        }
        self.launcher.blank(self.order.template.spec.shape, Urgency::Request).await
    }

    /// The worker has the lease before the client hears of it, so a daemon that dies now neither loses
    /// the sandbox nor hands it out again.
    async fn hand_over(
        &self,
        worker: &Worker,
        source: Source,
        setup: Duration,
        launch: Phases,
    ) -> Result<Record> {
        let Order { template, request, purpose, key, arrival } = self.order;
        let (limits, timeout) = (request.limits, request.timeout_ms.map(Duration::from_millis));
        if let Some(cpus) = limits.cpus {
            // If we die now, the next daemon must not take it for a member.
            worker.call(Call::Label(String::new()), Vec::new()).await?;
            self.launcher.workers.zygote.limit_cpu(&worker.id, scale(1000, cpus).try_into()?).await?;
        }
        let sandbox = Sandbox {
            id: worker.id.clone(),
            template: template.name.clone(),
            state: SandboxState::Running,
            source,
            worker_pid: Some(worker.pid),
            vcpus: template.spec.shape.vcpus,
            memory_mib: template.spec.shape.memory_mib,
            disk_mib: template.spec.disk_mib,
            limits,
            metadata: request.metadata.clone(),
            created_at: crate::timestamp(Duration::ZERO),
            expires_at: timeout.map(crate::timestamp),
            timings: timings(*arrival, setup, &[launch]),
            warning: self.warning.clone(),
            ended_at: None,
            end_cause: None,
            end_reason: None,
            console_tail: None,
        };
        let mut record = Record { sandbox, purpose: *purpose, key: key.clone() };
        let lease = Lease {
            label: Label::Lease(record.clone().into(), self.defaults.clone()).encode(),
            timeout,
            processes: limits.processes,
            disk_bytes_per_second: limits
                .disk_mib_per_second
                .and_then(|mib| NonZeroU64::new(u64::from(mib) << 20)),
            disk_requests_per_second: limits.disk_iops.and_then(|count| NonZeroU64::new(count.into())),
            console_bytes: limits.console_kib.map(|kib| kib << 10),
        };
        let wake = worker.call_until_ready(Call::Lease(lease), Vec::new()).await?;
        record.sandbox.timings = timings(*arrival, setup, &[launch, wake]);
        Ok(record)
    }
}

/// Orchestration is whatever the worker does not account for.
fn timings(arrival: Instant, blank_setup: Duration, steps: &[Phases]) -> Timings {
    let micros = |duration: Duration| duration.as_micros() as f64;
    let sum =
        |phase: fn(&Phases) -> Duration| steps.iter().map(|step| micros(phase(step))).fold(0.0, |a, b| a + b);
    let vmm_setup = micros(blank_setup) + sum(|step| step.vmm_setup);
    let (start, guest_ready, total) =
        (sum(|step| step.start), sum(|step| step.guest_ready), micros(arrival.elapsed()));
    Timings {
        orchestration_ms: (total - vmm_setup - start - guest_ready) / 1000.0,
        vmm_setup_ms: vmm_setup / 1000.0,
        start_ms: start / 1000.0,
        guest_ready_ms: guest_ready / 1000.0,
        total_ms: total / 1000.0,
    }
}
