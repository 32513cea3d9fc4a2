//! The clients, the faults and the promises of one seeded run.

use super::daemon::Daemon;
use super::world::{Data, World};
use crate::clock::Now;
use crate::error::Result;
use crate::sandbox::machine::samples::{at, running};
use crate::sandbox::machine::{
    Action, Activity, Event, Machine, NewCheckpoint, Pauser, Request, Resumer, Step, Ticket,
};
use crate::sandbox::model::{PausedBy, Sandbox, Status};
use brood_api::{EndCause, Mount, Network, OnTimeout};
use fastrand::Rng;
use std::collections::{BTreeMap, BTreeSet, HashMap};

const SEEDS: u64 = 600;
const MOMENTS: u64 = 400;

struct Scenario {
    rng: Rng,
    seconds: u64,
    world: World,
    /// `None` if the last daemon found no sandbox.
    daemon: Option<Daemon>,
    last_ticket: u64,
    /// The requests that wait for their answers.
    open: HashMap<Ticket, Request>,
    turn_holder: Option<Ticket>,
    promises: Promises,
    /// The explicit checkpoints that were acknowledged, and that nobody has asked to remove.
    checkpoints: BTreeSet<String>,
    /// The data of each checkpoint that has ever been on disk.
    data_at: HashMap<String, Data>,
    /// How often each rare thing has happened, to show that the runs reach it.
    seen: BTreeMap<&'static str, u32>,
}

/// What clients have been told, and so may rely on.
#[derive(Default)]
struct Promises {
    /// A checkpoint counts for this too.
    has_been_paused: bool,
    is_removed: bool,
    /// It was asked to go, or it reached a timeout that ends it.
    may_be_gone: bool,
    /// Each new policy has a higher bandwidth than the last.
    bandwidth: Option<u32>,
}

impl Scenario {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let sandbox = running(|profile| {
            profile.network.mbit_per_second = None;
            profile.wakes_on_use = rng.bool();
            profile.on_timeout = if rng.bool() { OnTimeout::Pause } else { OnTimeout::End };
            profile.timeout_ms = Some(rng.u64(1000..200_000));
            if rng.u8(..3) == 0 {
                profile.volumes.push(Mount { volume: "data".into(), path: "/data".into(), read_only: false });
            }
        });
        let mut world = World::default();
        world.start_worker(0, false);
        let mut daemon = Daemon::new(Machine::create(sandbox));
        // A create answers only after its first action.
        daemon.advance(&mut world, at(0), None);
        Self {
            rng,
            seconds: 0,
            world,
            daemon: Some(daemon),
            last_ticket: 0,
            open: HashMap::new(),
            turn_holder: None,
            promises: Promises::default(),
            checkpoints: BTreeSet::new(),
            data_at: HashMap::new(),
            seen: BTreeMap::new(),
        }
    }

    fn now(&self) -> Now {
        at(self.seconds)
    }

    fn note(&mut self, what: &'static str) {
        *self.seen.entry(what).or_default() += 1;
    }

    fn tell(&mut self, event: Event) {
        let now = self.now();
        if let Some(daemon) = &mut self.daemon {
            daemon.tell(&mut self.world, event, now);
        }
    }

    fn shown(&self) -> Option<&(Sandbox, Activity)> {
        self.daemon.as_ref()?.shown.as_ref()
    }

    fn one_moment(&mut self) {
        self.seconds += 1;
        match self.rng.u16(..1000) {
            ..620 => self.advance(true),
            620..740 => {
                let request = self.any_request();
                let ticket = self.open_request(&request);
                self.tell(Event::Asked(ticket, request));
            }
            740..840 => self.world.let_guest_write(),
            840..880 => self.give_turn_back(),
            880..920 => {
                let is_in_use = self.rng.bool();
                self.tell(Event::Tick { is_in_use });
            }
            920..960 => {
                let now = self.now();
                self.daemon.iter_mut().for_each(|daemon| daemon.flush(&mut self.world, now));
            }
            960..982 => self.restart_daemon(),
            // Before its first pause a crash is its end, which would make for short runs.
            982..999 if !self.promises.has_been_paused && self.rng.u8(..10) > 0 => {}
            982..994 => self.world.end_worker(EndCause::Killed),
            994..999 => {
                self.world.discard_worker();
                self.restart_daemon();
            }
            999.. => {
                self.promises.may_be_gone = true;
                self.world.end_worker(EndCause::TimedOut);
            }
        }
        self.check();
    }

    fn any_request(&mut self) -> Request {
        match self.rng.u8(..150) {
            ..20 => Request::Pause(Pauser::Owner { disk_only: false }),
            20..28 => Request::Pause(Pauser::Drain),
            28..55 => Request::Resume(Resumer::Owner { timeout_ms: None, boot: false }),
            55..58 => Request::Resume(Resumer::Owner { timeout_ms: Some(50_000), boot: false }),
            58..68 => Request::Resume(Resumer::Use),
            68..74 => Request::Resume(Resumer::EndOfDrain),
            74..80 => Request::SetTimeout(self.rng.u64(1..60_000)),
            80..88 => {
                let mbit_per_second = Some(self.seconds.try_into().unwrap());
                Request::SetNetwork(Network { mbit_per_second, ..Network::default() }.into())
            }
            88..95 => Request::TakeTurn,
            95..99 => Request::RefreshEntry,
            99 => Request::Remove,
            100..110 => Request::Checkpoint(self.new_checkpoint(None)),
            110..125 => Request::Checkpoint(self.new_checkpoint(Some("a command".into()))),
            125..132 => Request::RemoveCheckpoint(self.any_checkpoint()),
            132.. => Request::RollBack(self.any_checkpoint()),
        }
    }

    fn new_checkpoint(&self, before: Option<String>) -> NewCheckpoint {
        NewCheckpoint { id: self.seconds.to_string(), name: None, before }
    }

    fn any_checkpoint(&mut self) -> String {
        self.rng.choice(self.world.checkpoints.keys()).cloned().unwrap_or_default()
    }

    fn open_request(&mut self, request: &Request) -> Ticket {
        self.last_ticket += 1;
        let ticket = Ticket(self.last_ticket);
        self.promises.may_be_gone |= matches!(request, Request::Remove);
        if let Request::RemoveCheckpoint(id) = request {
            self.checkpoints.remove(id);
        }
        if self.daemon.is_some() {
            self.open.insert(ticket, request.clone());
        }
        ticket
    }

    /// A drain passes its turn on to a pause.
    fn give_turn_back(&mut self) {
        let Some(turn) = self.turn_holder.take() else { return };
        let pause = Request::Pause(Pauser::Drain);
        let next = self.rng.bool().then(|| (self.open_request(&pause), pause));
        self.tell(Event::TurnOver { turn, next });
    }

    fn advance(&mut self, with_faults: bool) {
        let now = self.now();
        let Some(daemon) = &mut self.daemon else { return };
        daemon.report_ending(&mut self.world, now);
        if let Some(Action::Step(
            Step::Save(..) | Step::Load { .. } | Step::Amend(..) | Step::TakeCheckpoint { .. },
        )) = daemon.actions.front()
        {
            assert_eq!(self.turn_holder, None, "it is changed while somebody has its turn");
        }
        daemon.advance(&mut self.world, now, with_faults.then_some(&mut self.rng));
        for (ticket, answer) in std::mem::take(&mut daemon.answers) {
            if ticket != Ticket::NOBODY {
                let request = self.open.remove(&ticket).expect("a request is answered twice");
                self.hear(ticket, request, answer);
            }
        }
    }

    fn hear(&mut self, ticket: Ticket, request: Request, answer: Result<Sandbox>) {
        let Ok(sandbox) = answer else { return self.note("a request failed") };
        match request {
            Request::Pause(_) => {
                let row = self.world.row.as_ref().expect("a paused sandbox has no row").read(self.now());
                // After a resume that failed, the row can be behind. It then leads back to the same files.
                assert!(row.is_running() || row.pause() == sandbox.pause(), "its row names another pause");
                assert!(matches!(sandbox.paused_by(), Some(PausedBy::Owner | PausedBy::Drain)));
                assert!(self.world.worker.is_none(), "a paused sandbox still has a worker");
                self.promises.has_been_paused = true;
                self.note("a pause");
            }
            Request::Resume(Resumer::Owner { .. }) => assert!(sandbox.is_running()),
            Request::Checkpoint(NewCheckpoint { id, before, .. }) => {
                assert!(self.world.checkpoints.contains_key(&id), "its checkpoint is not on disk");
                let is_doomed = |it: &Request| matches!(it, Request::RemoveCheckpoint(other) if *other == id);
                if before.is_none() && !self.open.values().any(is_doomed) {
                    self.checkpoints.insert(id);
                }
                self.promises.has_been_paused = true;
                self.note("a checkpoint");
            }
            Request::RemoveCheckpoint(id) => assert!(!self.world.checkpoints.contains_key(&id)),
            Request::RollBack(id) => {
                let files = &sandbox.pause().expect("it has nothing to go back to").files;
                assert_eq!(self.world.data_of(files), Some(self.data_at[&id]), "it went back elsewhere");
                assert_ne!(sandbox.paused_by(), Some(PausedBy::Crash));
                self.note(if sandbox.is_running() { "a rollback" } else { "a rollback that left it paused" });
            }
            Request::SetNetwork(network) => self.promises.bandwidth = network.mbit_per_second,
            Request::TakeTurn => assert_eq!(self.turn_holder.replace(ticket), None, "two have one turn"),
            Request::Remove => {
                assert!(
                    self.world.worker.is_none() && self.world.row.is_none() && self.world.entry.is_none()
                );
                self.promises.is_removed = true;
                self.note("a removal");
            }
            Request::Resume(_)
            | Request::SetTimeout(_)
            | Request::SetRetention(_)
            | Request::RefreshEntry => {}
        }
    }

    fn restart_daemon(&mut self) {
        if self.world.living_worker().is_some_and(|worker| worker.is_held) {
            self.note("a daemon died while the guest was held");
        }
        self.open.clear();
        self.turn_holder = None;
        let found = self.world.find_sandbox(self.now());
        self.daemon = found.map(|found| Daemon::new(Machine::adopt(found, self.now())));
    }

    /// The store deletes all files that nobody holds.
    fn collect_files(&mut self) {
        let mut held = BTreeSet::new();
        let entry = self.world.entry.as_ref().map(|entry| entry.read(self.now()));
        for sandbox in entry.iter().chain(self.shown().map(|(sandbox, _)| sandbox)) {
            held.extend(sandbox.pause().map(|pause| pause.files.clone()));
        }
        held.extend(self.daemon.as_ref().and_then(|daemon| daemon.pending_files.clone()));
        self.world.files.retain(|name, _| held.contains(name));
    }

    /// This must hold at every moment.
    fn check(&mut self) {
        self.collect_files();
        self.data_at.extend(self.world.checkpoints.iter().map(|(id, (_, data))| (id.clone(), *data)));
        let Promises { has_been_paused, is_removed, may_be_gone, bandwidth } = self.promises;
        let Some((sandbox, _)) = self.shown().cloned() else {
            return assert!(may_be_gone || !has_been_paused, "a sandbox that was paused is lost");
        };
        assert!(!is_removed, "a removed sandbox is back");
        assert!(sandbox.is_alive() || may_be_gone || !has_been_paused, "a sandbox that was paused has ended");
        assert!(sandbox.profile.network.mbit_per_second >= bandwidth, "an older network policy is back");
        if sandbox.is_alive() && !may_be_gone {
            self.check_checkpoints(&sandbox);
        }
        let last_rollback = sandbox.profile.last_rollback.as_ref();
        match &sandbox.status {
            Status::Paused(paused) if paused.by == PausedBy::Crash => {
                self.note("it went back to its last pause")
            }
            // Its owner has given up the latest writes.
            Status::Paused(paused) if last_rollback.is_some_and(|it| it.files == paused.pause.files) => {}
            // This is the moment at the end of a resume, before the machine has heard that the guest runs.
            Status::Paused(_) if self.world.worker.as_ref().is_some_and(|worker| !worker.is_held) => {
                let row = self.world.row.as_ref().expect("it has no row").read(self.now());
                assert!(row.is_running(), "its guest runs while its row says that it is paused");
            }
            Status::Paused(paused) => {
                let data = self.world.files.get(&paused.pause.files);
                assert_eq!(data, Some(&self.world.latest_data), "it is paused without its latest writes");
            }
            Status::Running(_) => {
                // Its owner has accepted the state that it was resumed from.
                self.world.latest_data =
                    self.world.worker.as_ref().map_or(self.world.latest_data, |it| it.data);
            }
            Status::Ended(_) => self.note("it ended"),
        }
    }

    fn check_checkpoints(&self, sandbox: &Sandbox) {
        let listed = &sandbox.profile.checkpoints;
        for id in &self.checkpoints {
            assert!(
                listed.find(id).is_ok() && self.world.checkpoints.contains_key(id),
                "a checkpoint is lost"
            );
        }
        let Some(pause) = sandbox.pause() else { return assert!(listed.is_empty()) };
        assert!(self.world.data_of(&pause.files).is_some(), "a crash would have no files to go back to");
        let is_newer = |time: &String| *time > pause.paused_at;
        assert!(!listed.iter().any(|it| is_newer(&it.created_at)), "a crash would pass over a checkpoint");
    }

    /// With no more faults or requests, all must come to rest.
    fn settle(&mut self) {
        for _ in 0..10_000 {
            self.seconds += 1;
            self.give_turn_back();
            self.advance(false);
            self.check();
            if self.turn_holder.is_none() && self.daemon.as_ref().is_none_or(|daemon| !daemon.has_work()) {
                break;
            }
        }
        assert!(self.open.is_empty(), "{:?} got no answer", self.open);
        let Some((sandbox, activity)) = self.shown().cloned() else { return };
        assert_eq!(activity, Activity::Idle);
        let guest_runs = self.world.living_worker().is_some_and(|worker| !worker.is_held);
        assert_eq!(guest_runs, sandbox.is_running(), "its guest does not do what it shows");
        if sandbox.is_alive() {
            let listed = BTreeSet::from_iter(sandbox.profile.checkpoints.iter().map(|it| &it.id));
            assert_eq!(listed, self.world.checkpoints.keys().collect(), "it does not list what is on disk");
        }
        let row = self.world.row.as_ref().expect("it has no row").read(self.now());
        assert_eq!((row.state(), row.paused_by()), (sandbox.state(), sandbox.paused_by()));
    }
}

/// Names the seed of a run that fails.
struct Running(u64);

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

#[test]
fn no_order_of_requests_failures_and_crashes_loses_a_sandbox_or_an_answer() {
    let mut seen = BTreeSet::new();
    for seed in 0..SEEDS {
        let _running = Running(seed);
        let mut scenario = Scenario::new(seed);
        for _ in 0..MOMENTS {
            scenario.one_moment();
        }
        scenario.settle();
        seen.extend(scenario.seen.into_keys());
    }
    assert_eq!(seen.len(), 9, "the runs reached only {seen:?}");
}
