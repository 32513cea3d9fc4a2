//! The daemon's connection to the zygote. One task owns it, so a caller that gives up half-way cannot
//! put requests and replies out of step, and nobody holds a lock across a spawn.

use crate::error::Detail;
use crate::error::{Context, Error, Result};
use crate::host::settings::Live;
use crate::refuse;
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
type Caller = oneshot::Sender<Result<Answer>>;

fn stopped() -> Error {
    Error::internal("the zygote stopped; see `journalctl -u brood-zygote`").with_detail(Detail::ZygoteStopped)
}

enum Errand {
    Spawn(Urgency, Birth),
    Other(Request, Caller),
}

struct Birth {
    spawn: Spawn,
    files: [OwnedFd; 2],
    caller: Caller,
}

#[derive(Default)]
struct Queues {
    others: VecDeque<(Request, Caller)>,
    /// Those that a client waits for, and the others.
    births: [VecDeque<Birth>; 2],
}

impl Queues {
    fn push(&mut self, errand: Errand) {
        match errand {
            Errand::Spawn(urgency, birth) => {
                self.births[usize::from(urgency != Urgency::Request)].push_back(birth)
            }
            Errand::Other(request, caller) => self.others.push_back((request, caller)),
        }
    }

    /// Kills go first, since they are quick and make room. Then all the spawns of one urgency that fit.
    fn pop(&mut self) -> Option<(Request, Vec<OwnedFd>, VecDeque<Caller>)> {
        if let Some((request, caller)) = self.others.pop_front() {
            return Some((request, Vec::new(), [caller].into()));
        }
        // The kill of one whose caller has left may have overtaken it.
        self.births.iter_mut().for_each(|births| births.retain(|birth| !birth.caller.is_closed()));
        let births = self.births.iter_mut().find(|births| !births.is_empty())?;
        let batch = births.drain(..births.len().min(MAX_BATCH));
        let (spawns, files, callers): (_, Vec<_>, _) =
            batch.map(|it| (it.spawn, it.files, it.caller)).collect();
        Some((Request::Spawn(spawns), files.into_flattened(), callers))
    }
}

#[derive(Clone)]
pub struct Zygote(mpsc::UnboundedSender<Errand>);

impl Zygote {
    pub fn new(settings: Live) -> Self {
        let (errands, queue) = mpsc::unbounded_channel();
        tokio::spawn(converse(settings, queue));
        Self(errands)
    }

    async fn ask(&self, errand: impl FnOnce(Caller) -> Errand) -> Result<Answer> {
        let (caller, answer) = oneshot::channel();
        let _ = self.0.send(errand(caller));
        match answer.await?? {
            (Reply::KvmUnusable(why), _) => refuse!(KvmUnusable, "this host has no usable KVM: {why}"),
            (Reply::Failed(why), _) => refuse!(Internal, "the zygote failed: {why}"),
            answer => Ok(answer),
        }
    }

    /// For requests that do no harm when they are carried out twice.
    async fn insist(&self, request: impl Fn() -> Request) -> Result<Reply> {
        Ok(outlasting_restarts(|| self.ask(|caller| Errand::Other(request(), caller))).await?.0)
    }

    /// `files` are the listening control socket and the end record. Returns the worker's pid and pidfd.
    pub async fn spawn(&self, spawn: Spawn, files: [OwnedFd; 2], urgency: Urgency) -> Result<(u32, OwnedFd)> {
        match self.ask(|caller| Errand::Spawn(urgency, Birth { spawn, files, caller })).await? {
            (Reply::Spawned { pid }, Some(pidfd)) => Ok((pid, pidfd)),
            (other, _) => refuse!(Internal, "the zygote answered a spawn with {other:?}"),
        }
    }

    pub async fn limit_cpu(&self, id: &str, millicores: u32) -> Result<()> {
        self.insist(|| Request::LimitCpu { id: id.into(), millicores }).await.map(drop)
    }

    /// Workers have other uids, so the daemon cannot signal them itself. The request is queued at once.
    pub fn kill(&self, id: &str) {
        let ((caller, answer), zygote, id) = (oneshot::channel(), self.clone(), id.to_owned());
        let _ = self.0.send(Errand::Other(Request::Kill { id: id.clone() }, caller));
        tokio::spawn(async move {
            if let Ok(Err(_)) = answer.await
                && let Err(error) = zygote.insist(|| Request::Kill { id: id.clone() }).await
            {
                tracing::warn!("cannot kill the worker {id}: {error}");
            }
        });
    }

    /// Each living worker's id and pid. Kills that were asked for earlier have been sent.
    pub async fn list(&self) -> Result<Vec<(String, u32)>> {
        match self.insist(|| Request::List).await? {
            Reply::Workers(workers) => Ok(workers),
            other => refuse!(Internal, "the zygote answered a list with {other:?}"),
        }
    }
}

async fn converse(settings: Live, mut errands: mpsc::UnboundedReceiver<Errand>) {
    let (mut socket, mut buffer, mut queues) = (None, vec![0; MAX_PACKET], Queues::default());
    loop {
        std::iter::from_fn(|| errands.try_recv().ok()).for_each(|errand| queues.push(errand));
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
                callers.pop_front().map(|caller| caller.send(Ok(answer)));
            }
            // It is kept only after a whole exchange.
            socket = Some(open);
            Ok::<_, Error>(())
        };
        if let Err(error) =
            tokio::time::timeout(config.ready_timeout, exchange).await.context("it did not answer").flatten()
        {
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
    let (packet, files) = (frame::encode(&(VERSION, request)), Vec::from_iter(files.iter().map(AsFd::as_fd)));
    // A send fails if the zygote has restarted since the last one, and then nothing was delivered.
    if let Some(socket) = kept.filter(|socket| fds::send(socket, &packet, &files).is_ok()) {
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
    Ok(crate::support::watch_readable(socket)?)
}

async fn receive(socket: &AsyncFd<OwnedFd>, buffer: &mut [u8]) -> Result<Answer> {
    let (mut received, mut decoder) = (Vec::new(), Decoder::default());
    match socket.async_io(Interest::READABLE, |socket| fds::receive(socket, buffer, &mut received)).await {
        Ok(0) => return Err(stopped()),
        Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => return Err(stopped()),
        length => decoder.push(&buffer[..length?]),
    }
    Ok((decoder.pop()?.context("its reply is cut short")?, received.pop()))
}

#[test]
fn requests_go_before_refills_in_batches_and_the_cancelled_not_at_all() {
    let (mut queues, mut waiting) = (Queues::default(), Vec::new());
    for number in 0..20 {
        let (caller, answer) = oneshot::channel();
        let shape = brood_wire::zygote::Shape { vcpus: 1, memory_mib: 64 };
        let spawn =
            Spawn { id: number.to_string(), shape, placement: Default::default(), logs_writes: false };
        let files = [(); 2].map(|()| tempfile::tempfile().unwrap().into());
        queues.push(Errand::Spawn(
            if number < 2 { Urgency::Refill } else { Urgency::Request },
            Birth { spawn, files, caller },
        ));
        waiting.extend((number != 5).then_some(answer));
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
