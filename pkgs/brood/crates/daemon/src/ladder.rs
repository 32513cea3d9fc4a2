//! One create, from admission down the ladder to a leased VM.

use crate::capacity::Promise;
use crate::defaults::Defaults;
use crate::error::{code_of, refuse};
use crate::label::{Key, Purpose, Record};
use crate::launcher::Launcher;
use crate::pools::{Pools, Refill};
use crate::template::Template;
use crate::volumes::Opened;
use crate::worker::{Line, Worker};
use crate::zygote::Urgency;
use crate::{lock, network, snapshots, startup};
use anyhow::{Context, Result};
use brood_api::{CreateSandbox, ErrorCode, Network, Sandbox, SandboxState, Source, Timings};
use brood_pool::Reap;
use brood_wire::worker::{Call, Phases};
use futures_util::future::OptionFuture;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A request that has been checked, and whose names are the host's own.
pub struct Order {
    pub template: Arc<Template>,
    /// Whether the template has another size than its own.
    pub resized: bool,
    pub request: CreateSandbox,
    pub owner: Option<String>,
    pub purpose: Purpose,
    pub key: Option<Key>,
    pub arrival: Instant,
    /// Whether its previews need no token.
    pub is_public: bool,
}

impl Order {
    fn network(&self) -> &Network {
        self.request.network.as_ref().unwrap_or(&self.template.spec.network)
    }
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
    volumes: &'a [Opened],
    warning: Option<String>,
    /// The last worker that was given the volumes.
    mounter: Mutex<Option<Line>>,
}

pub async fn lease(
    launcher: &Arc<Launcher>,
    pools: &Arc<Pools>,
    order: &Order,
    volumes: &[Opened],
) -> Result<(Leased, Afterwards)> {
    let Order { template, request, .. } = order;
    let defaults = template.defaults.with_env(&request.env);
    let mounter = Mutex::default();
    let descend = async {
        let promise = launcher.capacity.admit_sandbox(template.spec.shape, order.purpose)?;
        let refill = pools.note_request(template);
        anyhow::Ok((
            promise,
            refill,
            Descent { launcher, pools, order, defaults: &defaults, volumes, warning: None, mounter }
                .run()
                .await?,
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
                // A volume that cannot be mounted, or a full network, fares no better on a lower rung.
                Err(error) if matches!(code_of(&error), ErrorCode::BadRequest | ErrorCode::Conflict) => {
                    return Err(error);
                }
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
            self.prepare(&worker, network::filters_differ(self.order.network(), &template.spec.network))
                .await?;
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
            Source::Restore => launcher.restore(&worker, template, self.order.network(), false).await?,
            _ => {
                let (boot, _) = launcher.boot(&worker, template, self.order.network()).await?;
                startup::run(launcher, &worker, template).await.map(|()| boot)?
            }
        };
        self.prepare(&worker, false).await?;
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

    /// What only some sandboxes need. With none of it, the worker is not called.
    async fn prepare(&self, worker: &Worker, refilter: bool) -> Result<()> {
        let (launcher, limits) = (self.launcher, &self.order.request.limits);
        let private = self.order.request.private_network.as_ref();
        if limits.cpus.is_some() || refilter || private.is_some() || !self.volumes.is_empty() {
            // If we die now, the next daemon must not take it for a member.
            launcher.in_probe_time(worker.call(Call::Label(String::new()), Vec::new())).await?;
        }
        if refilter {
            launcher.workers.net.set_policy(&worker.id, self.order.network()).await?;
        }
        if let Some(private) = private {
            launcher.workers.net.join(&worker.id, self.order.owner.as_deref(), private).await?;
        }
        if !self.volumes.is_empty() {
            // One that failed on a higher rung shares our lock on them, and may not be dead yet.
            let last = lock(&self.mounter).replace(worker.line());
            let gone = async { Ok(OptionFuture::from(last.as_ref().map(Line::exited)).await) };
            launcher.in_time("waiting for a failed VM to let go of the volumes", gone).await?;
            launcher.mount(worker, self.volumes).await?;
        }
        launcher.limit_cpu(worker, limits).await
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
        let Order { template, request, owner, purpose, key, arrival, .. } = self.order;
        let sandbox = Sandbox {
            id: worker.id.clone(),
            template: template.name.clone(),
            state: SandboxState::Running,
            source,
            worker_pid: Some(worker.pid),
            vcpus: template.spec.shape.vcpus,
            memory_mib: template.spec.shape.memory_mib,
            disk_mib: template.spec.disk_mib,
            limits: request.limits,
            metadata: request.metadata.clone(),
            created_at: crate::timestamp(Duration::ZERO),
            expires_at: None,
            timings: timings(*arrival, setup, &[launch]),
            warning: self.warning.clone(),
            ended_at: None,
            end_cause: None,
            end_reason: None,
            console_tail: None,
            owner: owner.clone(),
            parent: None,
            address: worker.address(),
            network: self.order.network().clone(),
            private_network: request.private_network.clone(),
            ports: request.ports.clone(),
            volumes: request.volumes.clone(),
            on_timeout: request.on_timeout,
            wake: request.wake,
            paused_at: None,
            drained: false,
            interrupted: false,
        };
        let mut record = Record::new(sandbox, *purpose, template.spec.image_id.clone());
        record.key = key.clone();
        record.is_public = self.order.is_public;
        record.set_timeout(request.timeout_ms);
        let wake = self.launcher.lease(worker, &record, self.defaults).await?;
        record.sandbox.timings = timings(*arrival, setup, &[launch, wake]);
        Ok(record)
    }
}

/// Orchestration is whatever the worker does not account for.
pub fn timings(arrival: Instant, blank_setup: Duration, steps: &[Phases]) -> Timings {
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
