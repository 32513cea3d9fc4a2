//! How a request reaches one sandbox.
//!
//! A change is a message to the sandbox's driver, and the request only waits for the answer. So dropping the request
//! leaves nothing half-done.

use super::describe::describe;
use super::log::{self, Log};
use super::machine::{Activity, NewCheckpoint, Pauser, Request, Resumer, Ticket};
use super::model::{PausedBy, Profile, Sandbox, Status, unknown};
use super::samples::Samples;
use super::undo_steps;
use super::view::{Guest, View};
use crate::error::{Context, Error, Result};
use crate::host::keys::{ActiveKey, Caller};
use crate::host::policy;
use crate::refuse;
use crate::state::defaults::Defaults;
use crate::state::record::Retention;
use crate::state::saved;
use crate::state::store::{Artifact, ArtifactKind};
use crate::support::{kibibytes, lock};
use crate::vm::tasks::GuestTask;
use crate::vm::{Ending, Launcher, VisitToken, WorkerClient};
use brood_api::{Network, ResumeSandbox, Usage, limits};
use brood_wire::command::Spec;
use brood_wire::task::Task;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use tokio::sync::{mpsc, oneshot, watch};

pub(super) enum Message {
    Ask(Question),
    TurnOver { turn: Ticket, next: Option<Question> },
    End(Ending),
    CrowdedOut,
    WritesWait { worker_pid: u32, why: Option<String> },
}

pub(super) struct Question {
    pub ticket: Ticket,
    pub request: Request,
    pub reply: oneshot::Sender<Result<Sandbox>>,
}

#[derive(Clone)]
pub struct Handle(Arc<Inner>);

struct Inner {
    id: String,
    inbox: mpsc::UnboundedSender<Message>,
    view: watch::Receiver<View>,
    launcher: Arc<Launcher>,
    /// Each further copy stands for a request that is at work in the guest.
    visit: VisitToken,
    /// It is a `run` of an earlier daemon, whose client has yet to come back.
    is_orphan: AtomicBool,
    log: Arc<Mutex<Log>>,
    samples: Mutex<Samples>,
}

impl Handle {
    pub(super) fn new(
        inbox: mpsc::UnboundedSender<Message>,
        view: watch::Receiver<View>,
        visit: VisitToken,
        launcher: Arc<Launcher>,
        log: Arc<Mutex<Log>>,
    ) -> Self {
        let id = view.borrow().sandbox.id().into();
        Self(Arc::new(Inner {
            id,
            inbox,
            view,
            launcher,
            visit,
            is_orphan: false.into(),
            log,
            samples: Mutex::default(),
        }))
    }

    pub fn id(&self) -> &str {
        &self.0.id
    }

    pub fn sandbox(&self) -> Sandbox {
        self.look(Sandbox::clone)
    }

    pub fn profile(&self) -> Arc<Profile> {
        self.look(|sandbox| sandbox.profile.clone())
    }

    /// Reads the sandbox without copying it.
    pub fn look<T>(&self, question: impl FnOnce(&Sandbox) -> T) -> T {
        question(&self.0.view.borrow().sandbox)
    }

    pub fn describe(&self) -> brood_api::Sandbox {
        self.look(describe)
    }

    pub fn log(&self) -> MutexGuard<'_, Log> {
        lock(&self.0.log)
    }

    /// Returns the oldest first.
    pub fn log_entries(&self) -> Vec<log::Entry> {
        let sandbox = self.sandbox();
        self.log().entries(&sandbox)
    }

    pub fn samples(&self) -> MutexGuard<'_, Samples> {
        lock(&self.0.samples)
    }

    /// Says whether it runs, with no change under way.
    pub(super) fn is_at_rest(&self) -> bool {
        let view = self.0.view.borrow();
        view.activity == Activity::Idle && view.sandbox.is_running()
    }

    /// Returns the key that it belongs to, if that is still in force.
    pub fn owner_key(&self) -> Option<Arc<ActiveKey>> {
        self.0.launcher.host.keys.named(self.profile().owner.as_deref()?)
    }

    /// If its VM has just ended, this first waits until that is dealt with.
    pub async fn inspect(&self) -> Result<Sandbox> {
        let mut views = self.0.view.clone();
        let settled = views.wait_for(|view| !view.is_closing()).await;
        settled.map(|view| view.sandbox.clone()).map_err(|_| unknown(self.id()))
    }

    fn guest(&self) -> Result<Guest> {
        self.0.view.borrow().guest()
    }

    /// Fails unless the sandbox runs. Work in the guest uses [`Self::awake`] instead.
    pub fn worker(&self) -> Result<WorkerClient> {
        Ok(self.guest()?.worker)
    }

    /// Returns the worker, for work in the guest. It waits out a change in progress, and resumes a sandbox that
    /// wakes on use or that a drain has paused. The sandbox is in use for as long as the result lives.
    pub async fn awake(&self) -> Result<WorkerClient> {
        // This comes first, so that its timeout cannot pause it again between the resume and the request.
        let visit = self.0.visit.clone();
        if !self.is_at_rest() {
            let (_place, answer) = self.ask_revocably(Request::Resume(Resumer::Use));
            answer.await?;
        }
        Ok(self.worker()?.during(visit))
    }

    /// Comes between [`Self::awake`] and each change to the guest that its owner asks for. An undoable sandbox takes an
    /// undo step here, which `change` describes. The change must go to the worker that this returns, or not be made.
    pub async fn before_change(
        &self,
        worker: WorkerClient,
        change: impl FnOnce() -> String,
    ) -> Result<WorkerClient> {
        if !self.look(|sandbox| sandbox.profile.is_undoable) {
            return Ok(worker);
        }
        let step = NewCheckpoint::undo_step(undo_steps::shorten(change()));
        let (_place, answer) = self.ask_revocably(Request::Checkpoint(step));
        let stepped =
            answer.await.context("nothing was started, because its undo step could not be taken")?;
        let stepped_pid = stepped.running()?.worker_pid;
        // An undo that was next in turn has used this very step up.
        let view = self.0.view.borrow();
        if view.sandbox.running()?.worker_pid != stepped_pid {
            refuse!(RolledBack, "nothing was started, because the sandbox {} was rolled back", self.id());
        }
        Ok(view.guest()?.worker.during(self.0.visit.clone()))
    }

    /// Like [`Self::before_change`], for a task that may or may not change a file.
    pub async fn before_task(&self, worker: WorkerClient, spec: &Spec) -> Result<WorkerClient> {
        match spec.task.as_ref().and_then(undo_steps::of_task) {
            Some(change) => self.before_change(worker, || change).await,
            None => Ok(worker),
        }
    }

    /// Returns what the commands of a running sandbox inherit.
    pub async fn defaults(&self) -> Result<Arc<Defaults>> {
        self.guest()?.defaults(&self.0.launcher).await
    }

    /// Has the agent work on a file or connect to a port.
    pub async fn start_task(&self, task: Task, user: Option<String>) -> Result<GuestTask> {
        let worker = self.awake().await?;
        let spec = self.defaults().await?.task(task, user)?;
        let worker = self.before_task(worker, &spec).await?;
        GuestTask::start(worker, spec).await
    }

    pub async fn console(&self) -> Result<Vec<u8>> {
        let launcher = &self.0.launcher;
        let sandbox = self.inspect().await?;
        if let Ok(worker) = self.worker() {
            return launcher.in_time("reaching the worker", worker.console()).await;
        }
        let stored = launcher.host.db.console(self.id().into()).await;
        match (stored, sandbox.status) {
            // On a full disk it has no row yet.
            (Err(error), Status::Ended(ended)) => ended.console_tail.map(Vec::from).ok_or(error),
            (stored, _) => stored,
        }
    }

    /// Measures what a running sandbox uses of the host.
    pub async fn usage(&self) -> Result<Usage> {
        let usage = self.0.launcher.in_time("reaching the worker", self.worker()?.usage()).await?;
        let pid = self.sandbox().running()?.worker_pid;
        let status =
            std::fs::read_to_string(format!("/proc/{pid}/status")).context("cannot see its worker")?;
        Ok(Usage {
            cpu_ms: usage.cpu.as_millis().try_into()?,
            memory_bytes: kibibytes(&status, "RssAnon:")? << 10,
            disk_requests: usage.disk_requests,
            disk_read_bytes: usage.disk_read,
            disk_written_bytes: usage.disk_written,
            network_received_bytes: usage.network_received,
            network_sent_bytes: usage.network_sent,
        })
    }

    /// With `disk_only`, its memory is lost. A sandbox that is paused already keeps what it has.
    pub async fn pause(&self, disk_only: bool) -> Result<Sandbox> {
        self.ask(Request::Pause(Pauser::Owner { disk_only }))
            .await
            .with_context(|| format!("cannot pause {}", self.id()))
    }

    pub async fn resume(&self, ResumeSandbox { timeout_ms, boot }: ResumeSandbox) -> Result<Sandbox> {
        timeout_ms.map_or(Ok(()), limits::timeout).map_err(Error::bad_request)?;
        self.ask(Request::Resume(Resumer::Owner { timeout_ms, boot })).await
    }

    /// The timeout counts from now.
    pub async fn set_timeout(&self, ms: u64) -> Result<Sandbox> {
        limits::timeout(ms).map_err(Error::bad_request)?;
        self.ask(Request::SetTimeout(ms)).await
    }

    /// For a paused sandbox, the time counts from now. With `None`, it stays for as long as it is paused.
    pub async fn set_retention(&self, seconds: Option<u64>) -> Result<Sandbox> {
        self.ask(Request::SetRetention(seconds.map(Retention::new).transpose()?)).await
    }

    /// A paused sandbox gets the policy when it is resumed.
    pub async fn set_network(&self, caller: &Caller, network: Network) -> Result<Sandbox> {
        let turn = self.take_turn().await?;
        let of_template = &turn.defaults().await?.origin.network;
        // An admin may have opened more for this one than its template does.
        policy::check(&network, &turn.sandbox.profile.network, caller.is_admin())
            .or_else(|_| policy::check(&network, of_template, false))?;
        turn.pass_to(Request::SetNetwork(network.into())).await
    }

    /// Works in any state. By the time that it returns, no later daemon can adopt the VM. If writes to its volumes
    /// are lost, it removes the sandbox and still fails.
    pub async fn remove(&self) -> Result<()> {
        self.ask(Request::Remove).await.map(drop)
    }

    /// Brings its entry in `kept/` up to date. It waits for a step that is under way, but not for a turn.
    pub async fn refresh_entry(&self) -> Result<()> {
        self.ask(Request::RefreshEntry).await.map(drop)
    }

    /// Ends a running sandbox. If its worker has ended already, that ending counts instead.
    pub fn end(&self, ending: Ending) {
        self.send(Message::End(ending));
    }

    /// Says why the writes of the worker with this pid wait, or that they no longer do.
    pub fn note_writes_wait(&self, worker_pid: u32, why: Option<String>) {
        self.send(Message::WritesWait { worker_pid, why });
    }

    /// Waits until no change is under way, and keeps others from starting.
    pub async fn take_turn(&self) -> Result<Turn> {
        let (place, answer) = self.ask_revocably(Request::TakeTurn);
        Ok(Turn { sandbox: answer.await?, place })
    }

    pub(super) fn launcher(&self) -> &Launcher {
        &self.0.launcher
    }

    pub(super) fn mark_as_orphan(&self) {
        self.0.is_orphan.store(true, Relaxed);
    }

    /// Says yes to only the first who asks for an orphan.
    pub(super) fn adopt_orphan(&self) -> bool {
        self.0.is_orphan.swap(false, Relaxed)
    }

    pub(super) fn send(&self, message: Message) {
        // The driver is gone only if the sandbox is.
        let _ = self.0.inbox.send(message);
    }

    pub(super) async fn ask(&self, request: Request) -> Result<Sandbox> {
        let (question, answer) = self.question(request);
        self.send(Message::Ask(question));
        answer.await
    }

    /// Dropping the place withdraws the request, unless it has begun. It also ends a turn.
    fn ask_revocably(
        &self,
        request: Request,
    ) -> (PlaceInQueue, impl Future<Output = Result<Sandbox>> + use<>) {
        let (question, answer) = self.question(request);
        let place = PlaceInQueue { handle: self.clone(), ticket: question.ticket, next: None };
        self.send(Message::Ask(question));
        (place, answer)
    }

    fn question(&self, request: Request) -> (Question, impl Future<Output = Result<Sandbox>> + use<>) {
        static LAST_TICKET: AtomicU64 = AtomicU64::new(Ticket::NOBODY.0);
        let ticket = Ticket(LAST_TICKET.fetch_add(1, Relaxed) + 1);
        let (reply, answer) = oneshot::channel();
        let handle = self.clone();
        let answer = async move { answer.await.unwrap_or_else(|_| Err(unknown(handle.id()))) };
        (Question { ticket, request, reply }, answer)
    }
}

/// While it lives, the sandbox is neither paused, resumed nor changed. A running one can still end or be removed.
pub struct Turn {
    /// As it was when the turn began.
    pub sandbox: Sandbox,
    place: PlaceInQueue,
}

struct PlaceInQueue {
    handle: Handle,
    ticket: Ticket,
    next: Option<Question>,
}

impl Drop for PlaceInQueue {
    fn drop(&mut self) {
        self.handle.send(Message::TurnOver { turn: self.ticket, next: self.next.take() });
    }
}

impl Turn {
    pub fn handle(&self) -> &Handle {
        &self.place.handle
    }

    /// `None` unless the sandbox is paused.
    fn paused_files(&self) -> Option<Arc<Artifact>> {
        let Status::Paused(paused) = &self.sandbox.status else { return None };
        Some(self.handle().0.launcher.host.store.hold(ArtifactKind::Saved, &paused.pause.files))
    }

    /// Returns the files of a paused sandbox, for a copy. It fails if the sandbox has run on since they were written.
    pub(super) fn current_files(&self) -> Result<Option<Arc<Artifact>>> {
        if let Status::Paused(paused) = &self.sandbox.status {
            paused.check_uninterrupted(self.sandbox.id())?;
        }
        Ok(self.paused_files())
    }

    /// Returns what the commands of a running or paused sandbox inherit.
    pub async fn defaults(&self) -> Result<Arc<Defaults>> {
        match self.paused_files() {
            Some(files) => Ok(saved::read_defaults(&files.path).await?.into()),
            None => self.handle().defaults().await,
        }
    }

    pub async fn pause_for_drain(self) -> Result<Sandbox> {
        self.pass_to(Request::Pause(Pauser::Drain)).await
    }

    /// `None` unless a drain has paused it.
    pub async fn resume_after_drain(self) -> Option<Result<Sandbox>> {
        if self.sandbox.paused_by() != Some(PausedBy::Drain) {
            return None;
        }
        Some(self.pass_to(Request::Resume(Resumer::EndOfDrain)).await)
    }

    /// Ends the turn with a request that no other can get ahead of.
    pub(super) async fn pass_to(mut self, request: Request) -> Result<Sandbox> {
        let (question, answer) = self.handle().question(request);
        self.place.next = Some(question);
        drop(self);
        answer.await
    }
}
