//! Calls to a worker, for anybody who has to talk to it without owning it.

use super::connection::{ConnectionState, Outgoing};
use super::ending::Ending;
use crate::error::{Error, Result};
use crate::host::bulk::Flow;
use crate::refuse;
use crate::state::pins::Pins;
use brood_api::EndCause;
use brood_wire::frame;
use brood_wire::worker::{Call, Hello, Phases, Refusal, Reply, ToWorker, Usage};
use std::fs::File;
use std::sync::Arc;
use tokio::sync::{mpsc, oneshot};

#[derive(Clone)]
pub struct WorkerClient {
    outbox: mpsc::UnboundedSender<Outgoing>,
    pub(super) shared: Arc<ConnectionState>,
    pub(super) pins: Arc<Pins>,
    /// It stands for the request that this client serves.
    _visit: Option<VisitToken>,
}

/// Each copy stands for a request that is at work in a sandbox.
pub type VisitToken = Arc<()>;

impl WorkerClient {
    pub(super) fn new(outbox: mpsc::UnboundedSender<Outgoing>, flow: Flow, pins: Pins) -> Self {
        let shared = ConnectionState { flow: Arc::new(flow), ..ConnectionState::default() };
        Self { outbox, shared: Arc::new(shared), pins: Arc::new(pins), _visit: None }
    }

    pub fn kill(&self, why: &str) {
        self.shared.end(Ending::new(EndCause::Deleted, why));
    }

    /// Kills it at once, for a reason that those who wait on it hear.
    pub fn end(&self, ending: Ending) {
        self.shared.end(ending);
    }

    /// Ties a visit to this client. The visit lasts for as long as the client or a copy of it.
    pub fn during(self, visit: VisitToken) -> Self {
        Self { _visit: Some(visit), ..self }
    }

    /// Sends a call only if the worker knows it, and says whether it did. A worker of the first release would hang up.
    pub fn tell_if_known(&self, call: Call) -> bool {
        let is_known = self.knows(&call);
        if is_known {
            self.tell(call, Vec::new());
        }
        is_known
    }

    /// A worker that has yet to greet us knows nothing.
    pub(super) fn knows(&self, call: &Call) -> bool {
        self.shared.version.get().is_some_and(|version| *version >= call.version())
    }

    /// Says what the guest's agent can be asked, as a [`brood_wire::task::REVISION`]. The guest must be there already.
    pub async fn agent_revision(&self) -> Result<u32> {
        if let Some(revision) = self.shared.agent_revision.get() {
            return Ok(*revision);
        }
        self.hello().await?;
        if !self.knows(&Call::AgentRevision) {
            return Ok(0);
        }
        match self.call(Call::AgentRevision, Vec::new()).await? {
            Reply::Revision(revision) => {
                let _ = self.shared.agent_revision.set(revision);
                Ok(revision)
            }
            other => refuse!(Internal, "the worker answered {other:?}"),
        }
    }

    /// Takes a seat for a visitor of a preview, unless `most` are taken. Dropping the seat gives it back.
    pub fn take_seat(&self, most: usize) -> Option<Arc<()>> {
        (Arc::strong_count(&self.shared.seats) <= most).then(|| self.shared.seats.clone())
    }

    pub async fn ended(&self) -> &Ending {
        self.shared.ending.wait().await
    }

    pub fn ending(&self) -> Option<&Ending> {
        self.shared.ending.get()
    }

    /// Waits until the process is gone, which is some tens of milliseconds after it has ended.
    pub async fn exited(&self) {
        self.shared.exited.wait().await;
    }

    pub(super) async fn failure(&self) -> Error {
        let Ending { reason, code, .. } = self.ended().await;
        Error::new(*code, reason)
    }

    /// Waits for the greeting, which the worker sends once it is jailed and has made its KVM objects.
    pub async fn hello(&self) -> Result<&Hello> {
        tokio::select! {
            biased;
            error = self.failure() => Err(error),
            hello = self.shared.hello.wait() => Ok(hello),
        }
    }

    /// A worker that is being killed hears nothing more. A `Continue` would let a paused guest run on until the kill lands.
    pub(super) fn send(&self, message: &ToWorker, files: Vec<File>) {
        if self.ending().is_none() {
            let _ = self.outbox.send((frame::encode(message), files));
        }
    }

    /// Sends a call whose answer nobody needs.
    pub fn tell(&self, call: Call, files: Vec<File>) {
        self.send(&ToWorker::Call(u64::MAX, call), files);
    }

    pub async fn call(&self, call: Call, files: Vec<File>) -> Result<Reply> {
        let (done, reply) = oneshot::channel();
        if let Some(number) = self.shared.expect_reply(done) {
            self.send(&ToWorker::Call(number, call), files);
        }
        match reply.await {
            Ok(Ok(reply)) => Ok(reply),
            Ok(Err(Refusal::BadSnapshot(why))) => refuse!(BadSnapshot, "{why}"),
            Ok(Err(Refusal::NoCommand(why))) => refuse!(NotFound, "{why}"),
            Ok(Err(Refusal::BadRequest(why))) => refuse!(BadRequest, "{why}"),
            Ok(Err(Refusal::Full(why))) => refuse!(AtCapacity, "{why}"),
            Ok(Err(Refusal::Other(why))) => refuse!(Internal, "{why}"),
            Err(_) => Err(self.failure().await),
        }
    }

    /// Makes one of the calls that are answered when the guest is ready.
    pub async fn call_until_ready(&self, call: Call, files: Vec<File>) -> Result<Phases> {
        match self.call(call, files).await? {
            Reply::Ready(phases) => Ok(phases),
            Reply::Loaded { vmm_setup, .. } => Ok(Phases { vmm_setup, ..Phases::default() }),
            other => refuse!(Internal, "the worker answered {other:?}"),
        }
    }

    pub async fn console(&self) -> Result<Vec<u8>> {
        match self.call(Call::Console, Vec::new()).await? {
            Reply::Console(console) => Ok(console),
            other => refuse!(Internal, "the worker answered {other:?}"),
        }
    }

    pub async fn disk_bytes(&self) -> Result<u64> {
        match self.call(Call::DiskBytes, Vec::new()).await? {
            Reply::Bytes(bytes) => Ok(bytes),
            other => refuse!(Internal, "the worker answered {other:?}"),
        }
    }

    pub async fn usage(&self) -> Result<Usage> {
        match self.call(Call::Usage, Vec::new()).await? {
            Reply::Usage(usage) => Ok(usage),
            other => refuse!(Internal, "the worker answered {other:?}"),
        }
    }
}
