//! Carries out the pool policy of [`brood_pool`]: it spawns, probes and kills as told.
//!
//! Blank workers are pools too, one for each size of VM that some template has.

use super::report::{self, PoolState};
use super::targets::{self, PoolKey, WantedPool};
use crate::clock::monotonic_now;
use crate::error::Result;
use crate::host::capacity::Promise;
use crate::state::label::{Label, Membership};
use crate::state::names::owner_of;
use crate::support::lock;
use crate::templates::launch;
use crate::templates::{Catalog, Entry, Snapshots, Template};
use crate::vm::{Launcher, Urgency, Worker, WorkerClient};
use brood_api::{self as api, SetPool, Source};
use brood_pool::{Action, Event, MemberId, Tier};
use brood_wire::worker::Call;
use brood_wire::zygote::Shape;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{Notify, Semaphore};
use tokio::task::AbortHandle;

/// A refill waits for the reply of the request that caused it, but no longer than this.
const MAX_REFILL_DELAY: Duration = Duration::from_millis(100);
/// By this long after its boot, a guest's first report of free memory is due.
const FIRST_REPORT: Duration = Duration::from_millis(2100);
/// After the reply, a refill waits out the first of these, and each further one while no CPU is spare. So on a busy host
/// it does not slow down the client that reads the reply, or the command that follows a create.
const REFILL_DELAYS_MS: [u64; 4] = [1, 4, 16, 32];
/// A member maps its working set once it has waited this long, or that long again while no CPU is spare. So a host that
/// cannot keep up with its requests spends no time on pages that a tenant may never use.
const WAIT_BEFORE_MAPPING: Duration = Duration::from_millis(50);

struct Member {
    worker: Worker,
    /// Its template's name, and its share of the host. A blank worker has neither.
    holding: Option<(String, Promise)>,
}

struct State {
    policy: brood_pool::Pools<PoolKey>,
    /// Each pool's template and edition.
    declared: BTreeMap<PoolKey, (Arc<Template>, String)>,
    starting: HashMap<MemberId, AbortHandle>,
    ready: HashMap<MemberId, Member>,
    /// How many creates are starting a VM of their own.
    requests: usize,
}

pub struct Pools {
    state: Mutex<State>,
    changed: Notify,
    /// No more members than the spawn budget map their working sets at once.
    mapping_turns: Semaphore,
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
        tokio::spawn(self.pools.clone().reconcile_when_cpu_is_spare());
    }
}

/// A create's share of the spawn budget.
pub struct Ahead<'a>(&'a Pools);

impl Drop for Ahead<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).requests -= 1;
    }
}

impl Pools {
    /// The pools follow the catalog from now on. None is filled until [`Self::reconcile_forever`].
    pub fn new(snapshots: Arc<Snapshots>, catalog: &Catalog) -> Arc<Self> {
        let launcher = snapshots.launcher.clone();
        let seed = monotonic_now().subsec_nanos().into();
        let policy = brood_pool::Pools::new(targets::policy(&launcher.host.settings.now().config), seed);
        let state = State {
            policy,
            declared: BTreeMap::new(),
            starting: HashMap::new(),
            ready: HashMap::new(),
            requests: 0,
        };
        let budget = launcher.host.settings.now().config.spawn_budget.get();
        let mapping_turns = Semaphore::new(budget.min(Semaphore::MAX_PERMITS));
        let pools = Arc::new(Self {
            state: Mutex::new(state),
            changed: Notify::new(),
            mapping_turns,
            snapshots,
            launcher,
        });
        let subscriber = Arc::downgrade(&pools);
        catalog.subscribe(move |entries| {
            if let Some(pools) = subscriber.upgrade() {
                pools.declare(entries);
            }
        });
        pools
    }

    /// Makes the pools those of `templates` and no others, under the settings now in force.
    fn declare(&self, templates: &[Entry]) {
        let config = &self.launcher.host.settings.now().config;
        let wanted = targets::wanted_pools(config, templates);
        let state = &mut *lock(&self.state);
        state.policy.set_policy(targets::policy(config));
        state.policy.retain(|key| wanted.contains_key(key));
        let before = std::mem::take(&mut state.declared);
        for (key, WantedPool { target, template, edition }) in wanted {
            state.policy.configure(key.clone(), target);
            if before.get(&key).is_some_and(|(_, old)| *old != edition) {
                state.policy.roll_over(&key);
            }
            state.declared.insert(key, (template, edition));
        }
        self.changed.notify_one();
    }

    /// Tells the pools of a create, once for each. They grow and wake by that.
    pub fn note_request(self: &Arc<Self>, template: &Template) -> Refill {
        lock(&self.state).policy.request(&PoolKey::of(template), monotonic_now());
        self.note_request_for_blank(template.spec.shape)
    }

    pub fn note_request_for_blank(self: &Arc<Self>, shape: Shape) -> Refill {
        lock(&self.state).policy.request(&PoolKey::Blank(shape), monotonic_now());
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

    async fn reconcile_when_cpu_is_spare(self: Arc<Self>) {
        for delay in REFILL_DELAYS_MS.map(Duration::from_millis) {
            tokio::time::sleep(delay).await;
            if self.launcher.host.capacity.has_spare_cpu() {
                break;
            }
        }
        self.changed.notify_one();
    }

    pub fn go_ahead_of_refills(&self) -> Ahead<'_> {
        lock(&self.state).requests += 1;
        Ahead(self)
    }

    /// It never waits.
    pub fn take_member(&self, template: &Template, tier: Tier) -> Option<Worker> {
        self.take(PoolKey::of(template), tier)
    }

    /// Takes a blank worker for a request, or else spawns one. Also returns how long the request waited for its set-up.
    pub async fn blank_worker(&self, shape: Shape) -> Result<(Worker, Duration)> {
        let launcher = &self.snapshots.launcher;
        // One that has waited must show that it still answers, or what it is to load would get the blame.
        if let Some(worker) = self.take(PoolKey::Blank(shape), Tier::Hot)
            && launcher.in_probe_time(worker.console()).await.is_ok()
        {
            return Ok((worker, Duration::ZERO));
        }
        launcher.blank(shape, Urgency::Request).await
    }

    fn take(&self, key: PoolKey, tier: Tier) -> Option<Worker> {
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
        let mut state = lock(&self.state);
        let tier = if parked { Tier::Parked } else { Tier::Hot };
        let key = PoolKey::Template { name: template.clone(), spec };
        let declared = state.declared.get(&key).map(|(template, _)| template.clone());
        let outdated = state.declared.get(&key).is_some_and(|(_, current)| *current != edition);
        if let Some(id) = state.policy.adopt(&key, tier, outdated, born, monotonic_now()) {
            let holding = Some((
                template,
                self.launcher.host.capacity.hold_member(declared.as_ref().map(|it| &it.spec)),
            ));
            self.admit(&mut state, id, Member { worker, holding });
        }
    }

    pub fn shut_down(self: &Arc<Self>) {
        lock(&self.state).policy.shut_down();
        self.reconcile();
    }

    pub async fn reconcile_forever(self: Arc<Self>) {
        loop {
            let Some(wake_at) = self.reconcile() else {
                self.changed.notified().await;
                continue;
            };
            let _ =
                tokio::time::timeout(wake_at.saturating_sub(monotonic_now()), self.changed.notified()).await;
        }
    }

    /// Carries out what the policy asks for now, and returns when to ask it again. Every action runs as a task of its
    /// own, so a hung member holds up nothing else.
    fn reconcile(self: &Arc<Self>) -> Option<Duration> {
        let state = &mut *lock(&self.state);
        state.policy.set_requests(state.requests);
        for action in state.policy.reconcile(monotonic_now()) {
            match action {
                Action::Kill(id, why) => {
                    if let Some(Member { worker, holding: Some((template, _)) }) = state.ready.remove(&id) {
                        let detail = worker.ending().map(|ending| ending.reason.as_str());
                        self.launcher.host.events.reaped(&template, &worker.id, why, detail);
                    }
                    if let Some(task) = state.starting.remove(&id) {
                        task.abort();
                    }
                }
                Action::Probe(id) => {
                    let Some(Member { worker, holding }) = state.ready.get(&id) else { continue };
                    // A blank worker has no agent yet, so any answer will do.
                    let call = if holding.is_none() { Call::Console } else { Call::Probe };
                    let client = worker.client();
                    let pools = self.clone();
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
                    let tier = matches!(key, PoolKey::Template { .. }).then_some(tier);
                    let fill = self.clone().fill(id, template.clone(), edition.clone(), tier);
                    state.starting.insert(id, tokio::spawn(fill).abort_handle());
                }
            }
        }
        state.policy.next_wake()
    }

    fn report(&self, event: Event) {
        lock(&self.state).policy.handle(event, monotonic_now());
        self.changed.notify_one();
    }

    /// Makes a member, or with no tier a blank worker of the template's size.
    async fn fill(
        self: Arc<Self>,
        id: MemberId,
        template: Arc<Template>,
        edition: String,
        tier: Option<Tier>,
    ) {
        let made = match tier {
            Some(tier) => self.make_member(&template, edition, tier).await,
            None => self.make_blank(&template).await,
        };
        lock(&self.state).starting.remove(&id);
        match made {
            Ok(member) => {
                self.admit(&mut lock(&self.state), id, member);
                self.report(Event::Ready(id));
                if tier.is_some() {
                    self.let_map_ahead(id).await;
                }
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

    /// `None` once the member has been taken or killed.
    fn client_of(&self, id: MemberId) -> Option<WorkerClient> {
        lock(&self.state).ready.get(&id).map(|member| member.worker.client())
    }

    /// The member can be taken meanwhile. The regular probes judge its health.
    async fn let_map_ahead(&self, id: MemberId) {
        tokio::time::sleep(WAIT_BEFORE_MAPPING).await;
        let _turn = self.mapping_turns.acquire().await;
        while let Some(client) = self.client_of(id) {
            if self.launcher.host.capacity.has_spare_cpu() {
                let _ = self.launcher.in_probe_time(client.call(Call::MapAhead, Vec::new())).await;
                return;
            }
            tokio::time::sleep(WAIT_BEFORE_MAPPING).await;
        }
    }

    /// Wakes a parked guest once, so that it does not report its free memory as it wakes for its tenant. The regular
    /// probes judge its health.
    async fn let_catch_up(&self, id: MemberId) {
        tokio::time::sleep(FIRST_REPORT).await;
        if let Some(client) = self.client_of(id) {
            let _ = client.call(Call::Probe, Vec::new()).await;
        }
    }

    async fn make_blank(&self, template: &Template) -> Result<Member> {
        let (worker, _) = self.launcher.blank(template.spec.shape, Urgency::Refill).await?;
        Ok(Member { worker, holding: None })
    }

    async fn make_member(&self, template: &Template, edition: String, tier: Tier) -> Result<Member> {
        let holding =
            Some((template.name.clone(), self.launcher.host.capacity.admit_member(&template.spec)?));
        self.snapshots.ensure(template).await?;
        let (worker, _) = self.launcher.blank(template.spec.shape, Urgency::Refill).await?;
        self.launcher.workers.network.set_owner_soon(&worker.id, owner_of(&template.name));
        launch::restore(&self.launcher, &worker, template, &template.spec.network).await?;
        let parked = tier == Tier::Parked;
        let membership = Membership {
            template: template.name.clone(),
            spec: template.spec_hash.clone(),
            edition,
            parked,
            // This clock runs on from one daemon to the next, as a member's age must.
            born: monotonic_now(),
        };
        if parked {
            self.launcher.in_time("labelling the worker", worker.call(Call::Park, Vec::new())).await?;
        }
        let label = Call::Label(Label::Member(membership).encode());
        self.launcher.in_time("labelling the worker", worker.call(label, Vec::new())).await?;
        Ok(Member { worker, holding })
    }

    /// Makes a member ready. From now on, its death is seen at once.
    fn admit(self: &Arc<Self>, state: &mut State, id: MemberId, member: Member) {
        let pools = self.clone();
        let client = member.worker.client();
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
        let key = PoolKey::of(template);
        let members = self.members(&key);
        let status = lock(&self.state).policy.status(&key);
        report::describe(template, PoolState { target: targets::target(pool), members, status })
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

    /// Says whether the worker is a ready member that the next daemon can adopt.
    pub fn keeps(&self, worker_id: &str) -> bool {
        lock(&self.state)
            .ready
            .values()
            .any(|member| member.holding.is_some() && member.worker.id == worker_id)
    }
}
