//! One create, from its admission down the ladder to a leased VM.

use super::driver::{Pools, Refill};
use crate::error::{Context, Error, Result};
use crate::host::capacity::Promise;
use crate::host::policy;
use crate::refuse;
use crate::state::record::Purpose;
use crate::templates::launch;
use crate::templates::{Snapshots, Template, startup};
use crate::vm::{Equipment, Launcher, OwnedCommand, Worker, WorkerClient};
use brood_api::{ErrorCode, Network, Source, Timings};
use brood_pool::{Reap, Tier};
use brood_wire::command::Spec;
use brood_wire::worker::{Call, Lease, Phases};
use futures_util::future::{FusedFuture, FutureExt};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The VM that a create wants.
pub struct Wanted<'a> {
    pub template: &'a Arc<Template>,
    /// With none, it takes the highest rung that is ready.
    pub source: Option<Source>,
    pub purpose: Purpose,
    pub network: &'a Network,
    pub equipment: Equipment<'a>,
    /// It may go out with the lease, which saves a round trip to the guest.
    pub first_command: Option<&'a Spec>,
    /// When the request arrived.
    pub arrival: Instant,
}

/// How a VM came to be, which its lease records.
pub struct Provenance {
    pub source: Source,
    /// They lack the lease itself.
    pub timings: Timings,
    /// Says why the restore failed, if it booted cold for that reason.
    pub warning: Option<String>,
}

pub struct Leased<T> {
    pub worker: Worker,
    pub promise: Promise,
    /// What the caller made along with the lease.
    pub tenant: T,
    pub timings: Timings,
    /// The first command, if it went out with the lease.
    pub started: Option<OwnedCommand>,
    pub after_reply: AfterReply,
}

/// Dropping it does all that can wait until after the reply: the refill, and a missing snapshot or working set.
pub struct AfterReply {
    _refill: Refill,
    snapshot: Option<(Arc<Snapshots>, Arc<Template>)>,
}

impl Drop for AfterReply {
    fn drop(&mut self) {
        if let Some((snapshots, template)) = self.snapshot.take() {
            snapshots.ensure_in_background(template);
        }
    }
}

/// `draw_up` makes the lease for a worker. It is called again for each worker that is tried.
pub async fn lease<T>(
    pools: &Arc<Pools>,
    wanted: &Wanted<'_>,
    draw_up: impl Fn(&Worker, Provenance) -> Result<(T, Lease)>,
) -> Result<Leased<T>> {
    let launcher = &*pools.snapshots.launcher;
    let template = wanted.template;
    let leased: Result<_> = async {
        let promise = launcher.host.capacity.admit_sandbox(template.spec.shape, wanted.purpose)?;
        let refill = pools.note_request(template);
        let descent = Descent {
            launcher,
            pools,
            wanted,
            draw_up,
            warning: None,
            last_mounter: None,
            may_have_run: false,
        };
        let Landing { worker, tenant, source, timings, started } = descent.run().await?;
        let may_lack_cache = source == Source::Cold || template.spec.saved.is_some();
        let snapshot = may_lack_cache.then(|| (pools.snapshots.clone(), template.clone()));
        Ok(Leased {
            worker,
            promise,
            tenant,
            timings,
            started,
            after_reply: AfterReply { _refill: refill, snapshot },
        })
    }
    .await;
    leased
        .with_context(|| format!("cannot create a sandbox of {}", template.name))
        .inspect_err(|error| launcher.host.events.create_failed(&template.name, error))
}

struct Descent<'a, F> {
    launcher: &'a Launcher,
    pools: &'a Pools,
    wanted: &'a Wanted<'a>,
    draw_up: F,
    warning: Option<String>,
    /// The last worker that was given the volumes.
    last_mounter: Option<WorkerClient>,
    /// Whether a worker that failed may have run the first command, with its network.
    may_have_run: bool,
}

struct Landing<T> {
    worker: Worker,
    tenant: T,
    source: Source,
    timings: Timings,
    started: Option<OwnedCommand>,
}

impl<T, F: Fn(&Worker, Provenance) -> Result<(T, Lease)>> Descent<'_, F> {
    /// Takes the highest rung that is ready, and never waits for a higher one.
    async fn run(mut self) -> Result<Landing<T>> {
        if let Some(source) = self.wanted.source {
            let Some(landing) = self.try_rung(source).await? else {
                refuse!(NotReady, "the rung {source} has nothing ready");
            };
            return Ok(landing);
        }
        for source in [Source::Hot, Source::Parked, Source::Restore] {
            match self.try_rung(source).await {
                Ok(Some(landing)) => return Ok(landing),
                Ok(None) => {}
                Err(error) if self.may_have_run || would_fail_lower_too(source, &error) => return Err(error),
                Err(error) if source == Source::Restore => self.warning = Some(error.to_string()),
                Err(_) => {}
            }
        }
        self.try_rung(Source::Cold).await?.context("the cold rung is always ready")
    }

    /// `None` if the rung has nothing ready.
    async fn try_rung(&mut self, source: Source) -> Result<Option<Landing<T>>> {
        match source {
            Source::Hot | Source::Parked => {
                let tier = if source == Source::Hot { Tier::Hot } else { Tier::Parked };
                match self.pools.take_member(self.wanted.template, tier) {
                    Some(member) => self.use_member(member, source).await.map(Some),
                    None => Ok(None),
                }
            }
            Source::Restore if !self.wanted.template.has_snapshot() => Ok(None),
            // It is boxed so that a hot create need not copy its large future.
            Source::Restore | Source::Cold => Box::pin(self.start_own_vm(source)).await.map(Some),
        }
    }

    async fn use_member(&mut self, worker: Worker, source: Source) -> Result<Landing<T>> {
        let launcher = self.launcher;
        let Wanted { template, network, equipment, .. } = self.wanted;
        let has_other_filter = policy::filters_differ(network, &template.spec.network);
        if has_other_filter || !equipment.is_empty() {
            // If we die now, the next daemon must not take it for a member.
            launcher.in_probe_time(worker.call(Call::Label(String::new()), Vec::new())).await?;
            if has_other_filter {
                launcher.workers.network.set_policy(&worker.id, network).await?;
            }
            Box::pin(self.equip(&worker)).await?;
        }
        let (tenant, lease) = self.draw_up(&worker, source, Duration::ZERO, Phases::default())?;
        let (leased, started) = self.hand_over(&worker, source, lease).await?;
        let timings = timings(self.wanted.arrival, Duration::ZERO, &[leased]);
        Ok(Landing { worker, tenant, source, timings, started })
    }

    /// Also returns the first command, if that could go out with the lease.
    async fn hand_over(
        &mut self,
        worker: &Worker,
        source: Source,
        lease: Lease,
    ) -> Result<(Phases, Option<OwnedCommand>)> {
        // A command could write to a volume before we know that it is to run here.
        let first_command = self.wanted.first_command.filter(|_| self.wanted.equipment.volumes.is_empty());
        let Some(spec) = first_command.filter(|spec| worker.can_lease_and_start(&lease, spec)) else {
            let answer = worker.call_until_ready(Call::Lease(lease), Vec::new());
            return Ok((self.await_answer(worker, source, answer).await?, None));
        };
        let (leased, started) = self.lease_and_start(worker, source, lease, spec).await?;
        Ok((leased, Some(started)))
    }

    async fn await_answer<A>(
        &self,
        worker: &Worker,
        source: Source,
        answer: impl Future<Output = Result<A>>,
    ) -> Result<A> {
        if let Source::Restore | Source::Cold = source {
            return self.launcher.in_time("handing over the guest", answer).await;
        }
        // A member that is too slow for a probe is not worth waiting for.
        self.launcher.in_probe_time(answer).await.inspect_err(|error| {
            let why = if worker.ending().is_some() { Reap::Died } else { Reap::Unresponsive };
            let detail = format!("at its hand-out, {error}");
            self.launcher.host.events.reaped(&self.wanted.template.name, &worker.id, why, Some(&detail));
        })
    }

    /// The command may go to a lower rung only if this worker is dead and never answered. Its guest had no network then.
    async fn lease_and_start(
        &mut self,
        worker: &Worker,
        source: Source,
        lease: Lease,
        spec: &Spec,
    ) -> Result<(Phases, OwnedCommand)> {
        let mut answer = pin!(worker.lease_and_start(lease, spec.clone()).fuse());
        let outcome = self.await_answer(worker, source, &mut answer).await;
        if outcome.is_err() && !answer.is_terminated() {
            // This kill leaves the connection open, so an answer that is on its way still arrives.
            self.launcher.workers.platform.kill(&worker.id);
            let has_died_silently = async { Ok(answer.await.is_err()) };
            let has_died_silently = self.launcher.in_time("killing a late worker", has_died_silently).await;
            self.may_have_run = !has_died_silently.unwrap_or(false);
        }
        if self.may_have_run {
            return outcome.context("the command may have begun, in a sandbox that is now gone");
        }
        outcome
    }

    async fn start_own_vm(&mut self, source: Source) -> Result<Landing<T>> {
        let launcher = self.launcher;
        let Wanted { template, network, arrival, .. } = self.wanted;
        let _ahead = self.pools.go_ahead_of_refills();
        let (worker, setup) = self.pools.blank_worker(template.spec.shape).await?;
        let started = if source == Source::Restore {
            launch::restore(launcher, &worker, template, network).await?
        } else {
            let (booted, _disk) = launch::boot(launcher, &worker, template, network).await?;
            startup::run(launcher, &worker, template).await?;
            booted
        };
        self.equip(&worker).await?;
        let (tenant, lease) = self.draw_up(&worker, source, setup, started)?;
        let (leased, first_command) = self.hand_over(&worker, source, lease).await?;
        Ok(Landing {
            worker,
            tenant,
            source,
            timings: timings(*arrival, setup, &[started, leased]),
            started: first_command,
        })
    }

    async fn equip(&mut self, worker: &Worker) -> Result<()> {
        let equipment = &self.wanted.equipment;
        // A worker that failed on a higher rung shares our lock on the volumes, and may not be dead yet.
        if !equipment.volumes.is_empty()
            && let Some(failed) = self.last_mounter.replace(worker.client())
        {
            let gone = async {
                failed.exited().await;
                Ok(())
            };
            self.launcher.in_time("waiting for a failed VM to let go of the volumes", gone).await?;
        }
        self.launcher.equip(worker, equipment).await
    }

    /// The worker has the lease before the client hears of it, so a daemon that dies now neither loses
    /// the sandbox nor hands it out again.
    fn draw_up(
        &self,
        worker: &Worker,
        source: Source,
        setup: Duration,
        started: Phases,
    ) -> Result<(T, Lease)> {
        let timings = timings(self.wanted.arrival, setup, &[started]);
        (self.draw_up)(worker, Provenance { source, timings, warning: self.warning.clone() })
    }
}

fn would_fail_lower_too(source: Source, error: &Error) -> bool {
    match error.code {
        // A volume that cannot be mounted, or a private network that is full.
        ErrorCode::BadRequest | ErrorCode::Conflict => true,
        // The label is as long on every rung.
        ErrorCode::TooLarge => true,
        // A boot needs these as much as a restore does.
        ErrorCode::KvmUnusable | ErrorCode::BadImage => source == Source::Restore,
        _ => false,
    }
}

/// Orchestration is whatever the worker does not account for.
pub fn timings(arrival: Instant, blank_setup: Duration, steps: &[Phases]) -> Timings {
    let micros = |duration: Duration| duration.as_micros() as f64;
    let sum = |phase: fn(&Phases) -> Duration| steps.iter().fold(0.0, |sum, step| sum + micros(phase(step)));
    let vmm_setup = micros(blank_setup) + sum(|step| step.vmm_setup);
    let start = sum(|step| step.start);
    let guest_ready = sum(|step| step.guest_ready);
    let total = micros(arrival.elapsed());
    Timings {
        orchestration_ms: (total - vmm_setup - start - guest_ready) / 1000.0,
        vmm_setup_ms: vmm_setup / 1000.0,
        start_ms: start / 1000.0,
        guest_ready_ms: guest_ready / 1000.0,
        total_ms: total / 1000.0,
    }
}
