//! The daemon's connection to the zygote. One task owns it, so a caller that gives up half-way cannot
//! put requests and replies out of step, and nobody holds a lock across a spawn.

use crate::error::{Context, Detail, Error, Result};
use crate::host::settings::LiveSettings;
use crate::refuse;
use crate::support::watch_readable;
use crate::vm::platform::{Urgency, outlasting_restarts};
use brood_wire::fds;
use brood_wire::frame::{self, Decoder};
use brood_wire::zygote::{MAX_BATCH, MAX_PACKET, Reply, Request, Spawn, VERSION};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use tokio::io::{Interest, unix::AsyncFd};
use tokio::sync::{mpsc, oneshot};

type Answer = (Reply, Option<OwnedFd>);
type AnswerSender = oneshot::Sender<Result<Answer>>;

fn stopped() -> Error {
    Error::internal("the zygote stopped; see `journalctl -u brood-zygote`").with_detail(Detail::ZygoteStopped)
}

enum Errand {
    Spawn(Urgency, PendingSpawn),
    Other(Request, AnswerSender),
}

struct PendingSpawn {
    spawn: Spawn,
    files: [OwnedFd; 2],
    caller: AnswerSender,
}

#[derive(Default)]
struct Queues {
    others: VecDeque<(Request, AnswerSender)>,
    /// The spawns that a client waits for.
    urgent_spawns: VecDeque<PendingSpawn>,
    refill_spawns: VecDeque<PendingSpawn>,
}

impl Queues {
    fn push(&mut self, errand: Errand) {
        match errand {
            Errand::Spawn(Urgency::Request, pending) => self.urgent_spawns.push_back(pending),
            Errand::Spawn(Urgency::Refill | Urgency::Recording, pending) => {
                self.refill_spawns.push_back(pending)
            }
            Errand::Other(request, caller) => self.others.push_back((request, caller)),
        }
    }

    /// Returns the next request to send. Kills go first, since they are quick and make room. Then come all the spawns
    /// of one urgency that fit in a batch.
    fn pop(&mut self) -> Option<(Request, Vec<OwnedFd>, VecDeque<AnswerSender>)> {
        if let Some((request, caller)) = self.others.pop_front() {
            return Some((request, Vec::new(), [caller].into()));
        }
        // If a spawn's caller has left, its kill may have overtaken it.
        self.urgent_spawns.retain(|pending| !pending.caller.is_closed());
        self.refill_spawns.retain(|pending| !pending.caller.is_closed());
        let queue =
            if self.urgent_spawns.is_empty() { &mut self.refill_spawns } else { &mut self.urgent_spawns };
        if queue.is_empty() {
            return None;
        }
        let mut spawns = Vec::new();
        let mut files = Vec::new();
        let mut callers = VecDeque::new();
        for pending in queue.drain(..queue.len().min(MAX_BATCH)) {
            spawns.push(pending.spawn);
            files.extend(pending.files);
            callers.push_back(pending.caller);
        }
        Some((Request::Spawn(spawns), files, callers))
    }
}

#[derive(Clone)]
pub struct Zygote(mpsc::UnboundedSender<Errand>);

impl Zygote {
    pub fn new(settings: LiveSettings) -> Self {
        let (errands, queue) = mpsc::unbounded_channel();
        tokio::spawn(converse(settings, queue));
        Self(errands)
    }

    async fn ask(&self, errand: impl FnOnce(AnswerSender) -> Errand) -> Result<Answer> {
        let (caller, answer) = oneshot::channel();
        let _ = self.0.send(errand(caller));
        match answer.await?? {
            (Reply::KvmUnusable(why), _) => refuse!(KvmUnusable, "this host has no usable KVM: {why}"),
            (Reply::Failed(why), _) => refuse!(Internal, "the zygote failed: {why}"),
            answer => Ok(answer),
        }
    }

    /// Asks again if the zygote restarts. The request must do no harm when it is carried out twice.
    async fn insist(&self, request: impl Fn() -> Request) -> Result<Reply> {
        let (reply, _) = outlasting_restarts(|| self.ask(|caller| Errand::Other(request(), caller))).await?;
        Ok(reply)
    }

    /// Starts a worker, and returns its pid and pidfd. `files` are the listening control socket and the end record.
    pub async fn spawn(&self, spawn: Spawn, files: [OwnedFd; 2], urgency: Urgency) -> Result<(u32, OwnedFd)> {
        match self.ask(|caller| Errand::Spawn(urgency, PendingSpawn { spawn, files, caller })).await? {
            (Reply::Spawned { pid }, Some(pidfd)) => Ok((pid, pidfd)),
            (other, _) => refuse!(Internal, "the zygote answered a spawn with {other:?}"),
        }
    }

    pub async fn limit_cpu(&self, id: &str, millicores: u32) -> Result<()> {
        self.insist(|| Request::LimitCpu { id: id.into(), millicores }).await.map(drop)
    }

    /// Has the zygote kill a worker, whose uid is not the daemon's. The request is queued at once.
    pub fn kill(&self, id: &str) {
        let (caller, answer) = oneshot::channel();
        let zygote = self.clone();
        let id = id.to_owned();
        let _ = self.0.send(Errand::Other(Request::Kill { id: id.clone() }, caller));
        tokio::spawn(async move {
            if let Ok(Err(_)) = answer.await
                && let Err(error) = zygote.insist(|| Request::Kill { id: id.clone() }).await
            {
                tracing::warn!("cannot kill the worker {id}: {error}");
            }
        });
    }

    /// Lists each living worker's id and pid. Kills that were asked for earlier have been sent by then.
    pub async fn list(&self) -> Result<Vec<(String, u32)>> {
        match self.insist(|| Request::List).await? {
            Reply::Workers(workers) => Ok(workers),
            other => refuse!(Internal, "the zygote answered a list with {other:?}"),
        }
    }
}

async fn converse(settings: LiveSettings, mut errands: mpsc::UnboundedReceiver<Errand>) {
    let mut socket = None;
    let mut buffer = vec![0; MAX_PACKET];
    let mut queues = Queues::default();
    loop {
        while let Ok(errand) = errands.try_recv() {
            queues.push(errand);
        }
        let Some((request, files, mut callers)) = queues.pop() else {
            let Some(errand) = errands.recv().await else { return };
            queues.push(errand);
            continue;
        };
        let config = &settings.now().config;
        let exchange = async {
            let open = send(&config.zygote_socket, socket.take(), &request, files)?;
            while !callers.is_empty() {
                let answer = receive(&open, &mut buffer).await?;
                if let Some(caller) = callers.pop_front() {
                    let _ = caller.send(Ok(answer));
                }
            }
            // The socket is kept only after a whole exchange.
            socket = Some(open);
            Ok::<_, Error>(())
        };
        let outcome = tokio::time::timeout(config.ready_timeout, exchange).await;
        if let Err(error) = outcome.context("it did not answer").flatten() {
            let error = match error.detail {
                Some(Detail::ZygoteStopped) => error,
                _ => error.context("cannot reach the zygote"),
            };
            for caller in callers {
                let _ = caller.send(Err(error.clone()));
            }
        }
    }
}

fn send(
    path: &Path,
    kept: Option<AsyncFd<OwnedFd>>,
    request: &Request,
    files: Vec<OwnedFd>,
) -> Result<AsyncFd<OwnedFd>> {
    let packet = frame::encode(&(VERSION, request));
    let files: Vec<_> = files.iter().map(AsFd::as_fd).collect();
    // A send fails if the zygote has restarted since the last one, and then nothing was delivered.
    if let Some(socket) = kept
        && fds::send(&socket, &packet, &files).is_ok()
    {
        return Ok(socket);
    }
    let socket = socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    connect(&socket, &SocketAddrUnix::new(path)?).with_context(|| path.display().to_string())?;
    fds::send(&socket, &packet, &files)?;
    Ok(watch_readable(socket)?)
}

async fn receive(socket: &AsyncFd<OwnedFd>, buffer: &mut [u8]) -> Result<Answer> {
    let mut received = Vec::new();
    let mut decoder = Decoder::default();
    match socket.async_io(Interest::READABLE, |socket| fds::receive(socket, buffer, &mut received)).await {
        Ok(0) => return Err(stopped()),
        Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => return Err(stopped()),
        length => decoder.push(&buffer[..length?]),
    }
    Ok((decoder.pop()?.context("its reply is cut short")?, received.pop()))
}

#[test]
fn requests_go_before_refills_in_batches_and_the_cancelled_not_at_all() {
    let mut queues = Queues::default();
    let mut waiting = Vec::new();
    for number in 0..20 {
        let (caller, answer) = oneshot::channel();
        let shape = brood_wire::zygote::Shape { vcpus: 1, memory_mib: 64 };
        let spawn =
            Spawn { id: number.to_string(), shape, placement: Default::default(), records_pages: false };
        let files = [(); 2].map(|()| tempfile::tempfile().unwrap().into());
        let urgency = if number < 2 { Urgency::Refill } else { Urgency::Request };
        queues.push(Errand::Spawn(urgency, PendingSpawn { spawn, files, caller }));
        if number != 5 {
            waiting.push(answer);
        }
    }
    let batches = std::iter::from_fn(|| match queues.pop()? {
        (Request::Spawn(spawns), files, callers) => {
            Some((spawns[0].id.clone(), spawns.len(), files.len(), callers.len()))
        }
        _ => None,
    });
    assert_eq!(
        Vec::from_iter(batches),
        [("2".into(), 16, 32, 16), ("19".into(), 1, 2, 1), ("0".into(), 2, 4, 2)]
    );
}
