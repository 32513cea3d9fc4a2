//! Carries out the pool policy of [`brood_pool`]: it spawns, probes and kills as told.
//!
//! Blank workers are pools too, one for each size of VM that some template has.

use crate::error::Result;
use crate::host::capacity::Promise;
use crate::state::label::{Label, Membership};
use crate::state::names::owner_of;
use crate::support::lock;
use crate::templates::launch::{self, RestoreFor};
use crate::templates::{Catalog, Snapshots};
use crate::templates::{Entry, Template};
use crate::vm::{Launcher, Urgency, Worker};
use brood_api::{self as api, SetPool, Source};
use brood_pool::{Action, Event, MemberId, Policy, Shortfall, Target, Tier, Time};
use brood_wire::worker::Call;
use brood_wire::zygote::Shape;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::task::AbortHandle;

/// A member loses its working set as it waits, and shares its address layout with its siblings.
const DEFAULT_MAX_AGE: Duration = Duration::from_hours(1);
/// A refill waits for the reply of the request that caused it, but no longer than this.
const MAX_REFILL_DELAY: Duration = Duration::from_millis(100);
/// By this long after its boot, a guest's first report of free memory is due.
const FIRST_REPORT: Duration = Duration::from_millis(2100);
/// After the reply, so that a client that shares a core with us reads it first.
const MIN_REFILL_DELAY: Duration = Duration::from_millis(1);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum PoolKey {
    Blank(Shape),
    /// With the hash of its spec, so that no member of an older one serves a rebuilt template.
    Template {
        name: String,
        spec: String,
    },
}

impl PoolKey {
    fn of(template: &Template) -> Self {
        Self::Template { name: template.name.clone(), spec: template.spec_hash.clone() }
    }
}

struct Member {
    worker: Worker,
    /// Its template's name. A blank worker has none.
    holding: Option<(String, Promise)>,
}

struct State {
    policy: brood_pool::Pools<PoolKey>,
    /// Each pool's template and edition.
    declared: BTreeMap<PoolKey, (Arc<Template>, String)>,
    starting: HashMap<MemberId, AbortHandle>,
    ready: HashMap<MemberId, Member>,
    /// Creates that are starting a VM of their own.
    requests: usize,
}

pub struct Pools {
    state: Mutex<State>,
    changed: Notify,
    pub(crate) snapshots: Arc<Snapshots>,
    launcher: Arc<Launcher>,
}

/// Holds back the refill that a request causes. Drop it once the reply has gone out.
pub struct Refill {
    pools: Arc<Pools>,
    timer: AbortHandle,
}

impl Drop for Refill {
    fn drop(&mut self) {
        self.timer.abort();
        self.pools.reconcile_in(MIN_REFILL_DELAY);
    }
}

/// A create's share of the spawn budget.
pub struct Ahead<'a>(&'a Pools);

impl Drop for Ahead<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).requests -= 1;
    }
}

/// A member's age outlives the daemon.
fn now() -> Time {
    crate::clock::monotonic_now()
}

fn policy(config: &brood_config::Config) -> Policy {
    Policy {
        spawn_budget: config.spawn_budget.get(),
        spawns_per_pool: config.spawns_per_pool.get(),
        probe_interval: config.probe_interval,
        probe_timeout: config.probe_timeout,
        shrink_interval: config.shrink_interval,
    }
}

fn target(pool: SetPool) -> Target {
    let [hot, parked, max_hot, max_parked] =
        [pool.hot, pool.parked, pool.max_hot, pool.max_parked].map(Option::unwrap_or_default);
    let [max_age, idle_timeout] =
        [pool.max_age_ms, pool.idle_timeout_ms].map(|ms| ms.map(Duration::from_millis));
    let [max_age, idle_timeout] =
        [max_age.or(Some(DEFAULT_MAX_AGE)), idle_timeout].map(|it| it.filter(|time| !time.is_zero()));
    Target { hot, parked, max_hot, max_parked, max_age, idle_timeout }
}

impl Pools {
    /// The pools follow the catalog from now on. None is filled until [`Self::reconcile_forever`].
    pub fn new(snapshots: Arc<Snapshots>, catalog: &Catalog) -> Arc<Self> {
        let launcher = snapshots.launcher.clone();
        let policy =
            brood_pool::Pools::new(policy(&launcher.host.settings.now().config), now().subsec_nanos().into());
        let state = State {
            policy,
            declared: BTreeMap::new(),
            starting: HashMap::new(),
            ready: HashMap::new(),
            requests: 0,
        };
        let pools = Arc::new(Self { state: Mutex::new(state), changed: Notify::new(), snapshots, launcher });
        let subscriber = Arc::downgrade(&pools);
        catalog
            .subscribe(move |entries| subscriber.upgrade().iter().for_each(|pools| pools.declare(entries)));
        pools
    }

    /// Makes the pools those of `templates` and no others, under the settings now in force.
    ///
    /// A pool's edition is its template's id, which covers the kernel and agent, and the GC root,
    /// which on NixOS covers the VMM too. When that changes, the pool rolls over.
    fn declare(&self, templates: &[Entry]) {
        let (config, mut wanted) = (&self.launcher.host.settings.now().config, BTreeMap::new());
        let release = config.gc_root.as_ref().map(|root| root.display().to_string()).unwrap_or_default();
        for Entry { template, pool, .. } in templates.iter().cloned() {
            // Blank workers go too, once every template of their size has scaled to zero.
            let (pool, blank) = (pool.map(target), PoolKey::Blank(template.spec.shape));
            let others =
                wanted.get(&blank).map_or(Some(Duration::ZERO), |(it, ..): &(Target, _, _)| it.idle_timeout);
            let idle_timeout = pool.and_then(|pool| Some(pool.idle_timeout?.max(others?)));
            let blanks = Target { hot: config.blank_workers.into(), idle_timeout, ..Target::default() };
            wanted.insert(blank, (blanks, template.clone(), release.clone()));
            let edition = format!("{} {release}", template.id);
            wanted.extend(pool.map(|target| (PoolKey::of(&template), (target, template, edition))));
        }
        let state = &mut *lock(&self.state);
        state.policy.set_policy(policy(config));
        state.policy.retain(|key| wanted.contains_key(key));
        let before = std::mem::take(&mut state.declared);
        for (key, (target, template, edition)) in wanted {
            state.policy.configure(key.clone(), target);
            if before.get(&key).is_some_and(|(_, old)| *old != edition) {
                state.policy.roll_over(&key);
            }
            state.declared.insert(key, (template, edition));
        }
        self.changed.notify_one();
    }

    /// Once for each create. Pools grow and wake by it.
    pub fn note_request(self: &Arc<Self>, template: &Template) -> Refill {
        for key in [PoolKey::of(template), PoolKey::Blank(template.spec.shape)] {
            lock(&self.state).policy.request(&key, now());
        }
        Refill { pools: self.clone(), timer: self.reconcile_in(MAX_REFILL_DELAY) }
    }

    fn reconcile_in(self: &Arc<Self>, delay: Duration) -> AbortHandle {
        let pools = self.clone();
        let timer = tokio::spawn(async move {
            tokio::time::sleep(delay).await;
            pools.changed.notify_one();
        });
        timer.abort_handle()
    }

    pub fn go_ahead_of_refills(&self) -> Ahead<'_> {
        lock(&self.state).requests += 1;
        Ahead(self)
    }

    /// A member of the tier that serves `source`, or a blank worker for the lower rungs. It never waits.
    pub fn take(&self, template: &Template, source: Source) -> Option<Worker> {
        let (key, tier) = match source {
            Source::Hot => (PoolKey::of(template), Tier::Hot),
            Source::Parked => (PoolKey::of(template), Tier::Parked),
            Source::Restore | Source::Cold => (PoolKey::Blank(template.spec.shape), Tier::Hot),
        };
        let mut state = lock(&self.state);
        let id = state.policy.acquire(&key, tier)?;
        Some(state.ready.remove(&id)?.worker)
    }

    /// Takes in a member that an earlier daemon made. If its pool is gone, so is the worker.
    pub fn adopt(
        self: &Arc<Self>,
        worker: Worker,
        Membership { template, spec, edition, parked, born }: Membership,
    ) {
        let (mut state, tier) = (lock(&self.state), if parked { Tier::Parked } else { Tier::Hot });
        let key = PoolKey::Template { name: template.clone(), spec };
        let outdated = state.declared.get(&key).is_some_and(|(_, current)| *current != edition);
        if let Some(id) = state.policy.adopt(&key, tier, outdated, born, now()) {
            self.admit(
                &mut state,
                id,
                Member { worker, holding: Some((template, self.launcher.host.capacity.hold_member())) },
            );
        }
    }

    pub fn shut_down(self: &Arc<Self>) {
        lock(&self.state).policy.shut_down();
        self.reconcile();
    }

    pub async fn reconcile_forever(self: Arc<Self>) {
        loop {
            match self.reconcile() {
                Some(at) => _ = tokio::time::timeout(at.saturating_sub(now()), self.changed.notified()).await,
                None => self.changed.notified().await,
            }
        }
    }

    /// Every action runs as a task of its own, so a hung member holds up nothing else.
    fn reconcile(self: &Arc<Self>) -> Option<Duration> {
        let state = &mut *lock(&self.state);
        state.policy.set_requests(state.requests);
        for action in state.policy.reconcile(now()) {
            match action {
                Action::Kill(id, why) => {
                    if let Some(Member { worker, holding: Some((template, _)) }) = state.ready.remove(&id) {
                        self.launcher.host.events.reaped(
                            &template,
                            &worker.id,
                            why,
                            worker.ending().map(|it| &*it.reason),
                        );
                    }
                    state.starting.remove(&id).inspect(|task| task.abort());
                }
                Action::Probe(id) => {
                    let Some(Member { worker, holding }) = state.ready.get(&id) else { continue };
                    // A blank worker has no agent yet, so any answer will do.
                    let (pools, client, call) = (
                        self.clone(),
                        worker.client(),
                        if holding.is_none() { Call::Console } else { Call::Probe },
                    );
                    tokio::spawn(async move {
                        match client.call(call, Vec::new()).await {
                            Ok(_) => pools.report(Event::ProbeAnswered(id)),
                            Err(error) => {
                                pools.report(Event::Failed(id, format!("a member failed its probe: {error}")))
                            }
                        }
                    });
                }
                Action::Spawn(id, key, tier) => {
                    let Some((template, edition)) = state.declared.get(&key) else { continue };
                    let fill = self.clone().fill(
                        id,
                        template.clone(),
                        edition.clone(),
                        matches!(key, PoolKey::Template { .. }).then_some(tier),
                    );
                    state.starting.insert(id, tokio::spawn(fill).abort_handle());
                }
            }
        }
        state.policy.next_wake()
    }

    fn report(&self, event: Event) {
        lock(&self.state).policy.handle(event, now());
        self.changed.notify_one();
    }

    /// With no tier, makes a blank worker of the template's size.
    async fn fill(
        self: Arc<Self>,
        id: MemberId,
        template: Arc<Template>,
        edition: String,
        tier: Option<Tier>,
    ) {
        let made = match tier {
            Some(tier) => self.make_member(&template, edition, tier).await,
            None => (self.launcher.blank(template.spec.shape, Urgency::Refill).await)
                .map(|(worker, _)| Member { worker, holding: None }),
        };
        lock(&self.state).starting.remove(&id);
        match made {
            Ok(member) => {
                self.admit(&mut lock(&self.state), id, member);
                self.report(Event::Ready(id));
                if tier == Some(Tier::Parked) {
                    self.let_catch_up(id).await;
                }
            }
            Err(error) => {
                self.launcher.host.events.refill_failed(&template.name, &error);
                self.report(Event::Failed(id, error.to_string()));
            }
        }
    }

    /// A parked guest would otherwise report its free memory as it wakes for its tenant. Regular probes judge its health.
    async fn let_catch_up(&self, id: MemberId) {
        tokio::time::sleep(FIRST_REPORT).await;
        let client = lock(&self.state).ready.get(&id).map(|member| member.worker.client());
        if let Some(client) = client {
            let _ = client.call(Call::Probe, Vec::new()).await;
        }
    }

    async fn make_member(&self, template: &Template, edition: String, tier: Tier) -> Result<Member> {
        let holding = Some((template.name.clone(), self.launcher.host.capacity.admit_member()?));
        self.snapshots.ensure(template).await?;
        let (worker, _) = self.launcher.blank(template.spec.shape, Urgency::Refill).await?;
        self.launcher.workers.network.set_owner_soon(&worker.id, owner_of(&template.name));
        launch::restore(&self.launcher, &worker, template, &template.spec.network, RestoreFor::Pool).await?;
        let parked = tier == Tier::Parked;
        let membership = Membership {
            template: template.name.clone(),
            spec: template.spec_hash.clone(),
            edition,
            parked,
            born: now(),
        };
        for call in
            parked.then_some(Call::Park).into_iter().chain([Call::Label(Label::Member(membership).encode())])
        {
            self.launcher.in_time("labelling the worker", worker.call(call, Vec::new())).await?;
        }
        Ok(Member { worker, holding })
    }

    /// From now on, its death is seen at once.
    fn admit(self: &Arc<Self>, state: &mut State, id: MemberId, member: Member) {
        let (pools, client) = (self.clone(), member.worker.client());
        state.ready.insert(id, member);
        tokio::spawn(async move {
            let reason = &client.ended().await.reason;
            if lock(&pools.state).ready.contains_key(&id) {
                pools.report(Event::Failed(id, format!("a member ended: {reason}")));
            }
        });
    }

    fn members(&self, key: &PoolKey) -> Vec<api::Member> {
        let state = lock(&self.state);
        let members = state.policy.ready(key).filter_map(|(id, tier, outdated)| {
            let Member { worker, holding } = state.ready.get(&id)?;
            let tier = match tier {
                _ if holding.is_none() => Source::Restore,
                Tier::Hot => Source::Hot,
                Tier::Parked => Source::Parked,
            };
            Some(api::Member { id: worker.id.clone(), worker_pid: worker.pid, tier, outdated })
        });
        members.collect()
    }

    pub fn describe(&self, template: &Template, pool: SetPool) -> api::Pool {
        let (key, target) = (PoolKey::of(template), target(pool));
        let (members, status) = (self.members(&key), lock(&self.state).policy.status(&key));
        let count = |tier| members.iter().map(|member| u32::from(member.tier == tier)).sum();
        let milliseconds = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
        let retry_in = status.retry_at.unwrap_or_default().saturating_sub(now());
        let why_not_full = status.shortfall.map(|shortfall| {
            let why = match shortfall {
                Shortfall::Asleep => "scaled to zero until the next create".into(),
                Shortfall::BackingOff => format!("backing off for {:.1} s", retry_in.as_secs_f64()),
                Shortfall::Starting(_) if template.snapshot.making.try_lock().is_err() => {
                    "making its snapshot".into()
                }
                Shortfall::Starting(count) => format!("starting {count}"),
                Shortfall::BehindRequests => "waiting behind creates".into(),
                Shortfall::OutOfBudget => "waiting for its turn of the spawn_budget".into(),
            };
            status
                .last_error
                .iter()
                .fold(why, |why, error| format!("{why}; failure {}: {error}", status.failures))
        });
        api::Pool {
            template: template.name.clone(),
            hot: count(Source::Hot),
            parked: count(Source::Parked),
            target_hot: status.wanted[Tier::Hot as usize],
            target_parked: status.wanted[Tier::Parked as usize],
            min_hot: target.hot,
            min_parked: target.parked,
            max_hot: target.range(Tier::Hot).1,
            max_parked: target.range(Tier::Parked).1,
            max_age_ms: target.max_age.map(milliseconds),
            idle_timeout_ms: target.idle_timeout.map(milliseconds),
            members,
            why_not_full,
            last_error: status.last_error,
            failures: status.failures,
            retry_in_ms: milliseconds(retry_in),
        }
    }

    /// Describes the pools of those entries that have one.
    pub fn describe_all(&self, entries: &[Entry]) -> Vec<api::Pool> {
        entries.iter().filter_map(|entry| Some(self.describe(&entry.template, entry.pool?))).collect()
    }

    pub fn blank_workers(&self) -> Vec<api::Member> {
        let keys: Vec<_> = lock(&self.state)
            .declared
            .keys()
            .filter(|key| matches!(key, PoolKey::Blank(_)))
            .cloned()
            .collect();
        keys.iter().flat_map(|key| self.members(key)).collect()
    }

    /// Whether the worker is a ready member that the next daemon can adopt.
    pub fn keeps(&self, worker_id: &str) -> bool {
        lock(&self.state)
            .ready
            .values()
            .any(|member| member.holding.is_some() && member.worker.id == worker_id)
    }
}
