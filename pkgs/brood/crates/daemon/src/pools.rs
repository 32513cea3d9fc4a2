//! Carries out the pool policy of [`brood_pool`]: it spawns, probes and kills as told.
//!
//! Blank workers are pools too, one for each size of VM that some template has.

use crate::label::Label;
use crate::launcher::Launcher;
use crate::settings::Live;
use crate::template::Template;
use crate::templates::Entry;
use crate::worker::Worker;
use crate::{lock, snapshots};
use anyhow::Result;
use brood_pool::{Action, Event, MemberId, Policy, Target, Tier};
use brood_proto::api::{self, Source};
use brood_proto::worker::Call;
use brood_proto::zygote::Shape;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::Notify;
use tokio::task::AbortHandle;
use tokio::time::Instant;

/// A refill waits for the reply of the request that caused it, but no longer than this.
const MAX_REFILL_DELAY: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Blank(Shape),
    /// With the hash of its spec, so that no member of an older one serves a rebuilt template.
    Template {
        name: String,
        spec: String,
    },
}

impl Key {
    fn of(template: &Template) -> Self {
        Self::Template { name: template.name.clone(), spec: template.spec_hash.clone() }
    }
}

struct Member {
    worker: Worker,
    is_blank: bool,
}

struct State {
    policy: brood_pool::Pools<Key>,
    /// Each pool's template and edition.
    declared: BTreeMap<Key, (Arc<Template>, String)>,
    starting: HashMap<MemberId, AbortHandle>,
    ready: HashMap<MemberId, Member>,
}

pub struct Pools {
    state: Mutex<State>,
    changed: Notify,
    epoch: Instant,
    launcher: Arc<Launcher>,
    settings: Live,
}

/// Holds back the refill of a member that was taken. Drop it once the reply has gone out.
pub struct Refill {
    pools: Arc<Pools>,
    timer: AbortHandle,
}

impl Drop for Refill {
    fn drop(&mut self) {
        self.timer.abort();
        self.pools.changed.notify_one();
    }
}

fn policy(config: &brood_config::Config) -> Policy {
    Policy {
        spawn_budget: config.spawn_budget.get(),
        spawns_per_pool: config.spawns_per_pool.get(),
        probe_interval: config.probe_interval,
        probe_timeout: config.probe_timeout,
    }
}

impl Pools {
    pub fn new(settings: Live, launcher: Arc<Launcher>) -> Arc<Self> {
        let policy = brood_pool::Pools::new(policy(&settings.now().config));
        let state =
            State { policy, declared: BTreeMap::new(), starting: HashMap::new(), ready: HashMap::new() };
        Arc::new(Self {
            state: Mutex::new(state),
            changed: Notify::new(),
            epoch: Instant::now(),
            launcher,
            settings,
        })
    }

    /// Makes the pools those of `templates` and no others, under the settings now in force.
    ///
    /// A pool's edition is its template's id, which covers the kernel and agent, and the GC root,
    /// which on NixOS covers the VMM too. When that changes, the pool rolls over.
    pub fn declare(&self, templates: Vec<Entry>) {
        let (config, mut wanted) = (&self.settings.now().config, BTreeMap::new());
        let release = config.gc_root.as_ref().map(|root| root.display().to_string()).unwrap_or_default();
        for Entry { template, pool, .. } in templates {
            let blanks = Target { hot: config.blank_workers.into(), parked: 0 };
            wanted.insert(Key::Blank(template.spec.shape), (blanks, template.clone(), release.clone()));
            let edition = format!("{} {release}", template.id);
            wanted.extend(pool.map(|target| (Key::of(&template), (target, template, edition))));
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

    /// A member of the tier that serves `source`, or a blank worker for the lower rungs. It never waits.
    pub fn take(self: &Arc<Self>, template: &Template, source: Source) -> Option<(Worker, Refill)> {
        let (key, tier) = match source {
            Source::Hot => (Key::of(template), Tier::Hot),
            Source::Parked => (Key::of(template), Tier::Parked),
            Source::Restore | Source::Cold => (Key::Blank(template.spec.shape), Tier::Hot),
        };
        let mut state = lock(&self.state);
        let id = state.policy.acquire(&key, tier)?;
        let (worker, pools) = (state.ready.remove(&id)?.worker, self.clone());
        let timer = tokio::spawn(async move {
            tokio::time::sleep(MAX_REFILL_DELAY).await;
            pools.changed.notify_one();
        });
        Some((worker, Refill { pools: self.clone(), timer: timer.abort_handle() }))
    }

    /// Takes in a member that an earlier daemon made. If its pool is gone, so is the worker.
    pub fn adopt(self: &Arc<Self>, worker: Worker, name: String, spec: String, edition: &str, parked: bool) {
        let (mut state, tier) = (lock(&self.state), if parked { Tier::Parked } else { Tier::Hot });
        let key = Key::Template { name, spec };
        let outdated = state.declared.get(&key).is_some_and(|(_, current)| current != edition);
        if let Some(id) = state.policy.adopt(&key, tier, outdated, self.epoch.elapsed()) {
            self.admit(&mut state, id, Member { worker, is_blank: false });
        }
    }

    pub fn shut_down(self: &Arc<Self>) {
        lock(&self.state).policy.shut_down();
        self.reconcile();
    }

    pub async fn reconcile_forever(self: Arc<Self>) {
        loop {
            match self.reconcile() {
                Some(at) => _ = tokio::time::timeout_at(self.epoch + at, self.changed.notified()).await,
                None => self.changed.notified().await,
            }
        }
    }

    /// Every action runs as a task of its own, so a hung member holds up nothing else.
    fn reconcile(self: &Arc<Self>) -> Option<Duration> {
        let state = &mut *lock(&self.state);
        for action in state.policy.reconcile(self.epoch.elapsed()) {
            match action {
                Action::Kill(id) => {
                    state.ready.remove(&id);
                    state.starting.remove(&id).inspect(|task| task.abort());
                }
                Action::Probe(id) => {
                    let Some(Member { worker, is_blank }) = state.ready.get(&id) else { continue };
                    // A blank worker has no agent yet, so any answer will do.
                    let (pools, line, call) =
                        (self.clone(), worker.line(), if *is_blank { Call::Console } else { Call::Probe });
                    tokio::spawn(async move {
                        match line.call(call, Vec::new()).await {
                            Ok(_) => pools.report(Event::ProbeAnswered(id)),
                            Err(error) => pools
                                .report(Event::Failed(id, format!("a member failed its probe: {error:#}"))),
                        }
                    });
                }
                Action::Spawn(id, key, tier) => {
                    let Some((template, edition)) = state.declared.get(&key) else { continue };
                    let fill = self.clone().fill(
                        id,
                        template.clone(),
                        edition.clone(),
                        matches!(key, Key::Template { .. }).then_some(tier),
                    );
                    state.starting.insert(id, tokio::spawn(fill).abort_handle());
                }
            }
        }
        state.policy.next_wake()
    }

    fn report(&self, event: Event) {
        lock(&self.state).policy.handle(event, self.epoch.elapsed());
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
            None => self.launcher.blank(template.spec.shape).await.map(|(worker, _)| worker),
        };
        lock(&self.state).starting.remove(&id);
        match made {
            Ok(worker) => {
                self.admit(&mut lock(&self.state), id, Member { worker, is_blank: tier.is_none() });
                self.report(Event::Ready(id));
            }
            Err(error) => {
                tracing::warn!(template = template.name, "cannot refill: {error:#}");
                self.report(Event::Failed(id, format!("{error:#}")));
            }
        }
    }

    async fn make_member(&self, template: &Template, edition: String, tier: Tier) -> Result<Worker> {
        snapshots::ensure(&self.launcher, template).await?;
        let (worker, _) = self.launcher.blank(template.spec.shape).await?;
        self.launcher.restore(&worker, template).await?;
        self.launcher.rehearse(&worker, template).await?;
        let parked = tier == Tier::Parked;
        let label = Label::Member {
            template: template.name.clone(),
            spec: template.spec_hash.clone(),
            edition,
            parked,
        };
        for call in parked.then_some(Call::Park).into_iter().chain([Call::Label(label.encode())]) {
            self.launcher.in_time("labelling the worker", worker.call(call, Vec::new())).await?;
        }
        Ok(worker)
    }

    /// From now on, its death is seen at once.
    fn admit(self: &Arc<Self>, state: &mut State, id: MemberId, member: Member) {
        let (pools, line, worker) = (self.clone(), member.worker.line(), member.worker.id.clone());
        state.ready.insert(id, member);
        tokio::spawn(async move {
            let reason = &line.ended().await.reason;
            if lock(&pools.state).ready.contains_key(&id) {
                tracing::warn!(worker, "a pool member ended: {reason}");
                pools.report(Event::Failed(id, format!("a member ended: {reason}")));
            }
        });
    }

    fn members(&self, key: &Key) -> Vec<api::Member> {
        let state = lock(&self.state);
        let members = state.policy.ready(key).filter_map(|(id, tier, outdated)| {
            let Member { worker, is_blank } = state.ready.get(&id)?;
            let tier = match tier {
                _ if *is_blank => Source::Restore,
                Tier::Hot => Source::Hot,
                Tier::Parked => Source::Parked,
            };
            Some(api::Member { id: worker.id.clone(), worker_pid: worker.pid, tier, outdated })
        });
        members.collect()
    }

    pub fn describe(&self, template: &Template, target: Target) -> api::Pool {
        let key = Key::of(template);
        let members = self.members(&key);
        let count = |tier| members.iter().map(|member| u32::from(member.tier == tier)).sum();
        api::Pool {
            template: template.name.clone(),
            hot: count(Source::Hot),
            parked: count(Source::Parked),
            target_hot: target.hot,
            target_parked: target.parked,
            last_error: lock(&self.state).policy.last_error(&key).map(String::from),
            members,
        }
    }

    pub fn blank_workers(&self) -> Vec<api::Member> {
        let keys: Vec<_> =
            lock(&self.state).declared.keys().filter(|key| matches!(key, Key::Blank(_))).cloned().collect();
        keys.iter().flat_map(|key| self.members(key)).collect()
    }

    /// Whether the worker is a ready member that the next daemon can adopt.
    pub fn keeps(&self, worker_id: &str) -> bool {
        lock(&self.state).ready.values().any(|member| !member.is_blank && member.worker.id == worker_id)
    }
}
