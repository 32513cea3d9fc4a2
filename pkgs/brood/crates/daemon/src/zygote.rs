//! The daemon's connection to the zygote. One task owns it, so a caller that gives up half-way
//! cannot put requests and replies out of step.

use crate::error::refuse;
use crate::settings::Live;
use anyhow::{Context, Result, bail};
use brood_proto::fds;
use brood_proto::frame::{self, Decoder};
use brood_proto::zygote::{MAX_PACKET, Reply, Request, Shape, VERSION};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use tokio::io::{Interest, unix::AsyncFd};
use tokio::sync::{mpsc, oneshot};

type Answer = (Reply, Option<OwnedFd>);

/// The zygote ended before it answered, and may or may not have done what was asked.
#[derive(Debug, thiserror::Error)]
#[error("it stopped; see `journalctl -u brood-zygote`")]
pub struct Stopped;

/// Asks the next zygote when one stops half-way, which a restart can make it do.
pub async fn outlasting_restarts<T, F: Future<Output = Result<T>>>(ask: impl Fn() -> F) -> Result<T> {
    for _ in 0..2 {
        match ask().await {
            Err(error) if error.is::<Stopped>() => {}
            outcome => return outcome,
        }
    }
    ask().await
}

struct Job {
    request: Request,
    fds: Vec<OwnedFd>,
    done: oneshot::Sender<Result<Answer>>,
}

#[derive(Clone)]
pub struct Zygote(mpsc::UnboundedSender<Job>);

impl Zygote {
    pub fn new(settings: Live) -> Self {
        let (jobs, mut queue) = mpsc::unbounded_channel::<Job>();
        tokio::spawn(async move {
            let (mut socket, mut buffer) = (None, vec![0; MAX_PACKET]);
            while let Some(Job { request, fds, done }) = queue.recv().await {
                let config = &settings.now().config;
                let answer = tokio::time::timeout(
                    config.ready_timeout,
                    exchange(&config.zygote_socket, &mut socket, &request, fds, &mut buffer),
                );
                let answer =
                    answer.await.context("it did not answer").flatten().context("cannot reach the zygote");
                if let Err(Err(error)) = done.send(answer) {
                    tracing::warn!("{request:?}: {error:#}");
                }
            }
        });
        Self(jobs)
    }

    /// The request is queued at once, whether or not the future is awaited.
    fn ask(&self, request: Request, fds: Vec<OwnedFd>) -> impl Future<Output = Result<Answer>> + use<> {
        let (done, answer) = oneshot::channel();
        let _ = self.0.send(Job { request, fds, done });
        async {
            match answer.await?? {
                (Reply::KvmUnusable(why), _) => refuse!(KvmUnusable, "this host has no usable KVM: {why}"),
                (Reply::Failed(why), _) => bail!("the zygote failed: {why}"),
                answer => Ok(answer),
            }
        }
    }

    /// Returns the worker's pid and pidfd.
    pub async fn spawn(
        &self,
        id: &str,
        shape: Shape,
        listener: OwnedFd,
        record: OwnedFd,
    ) -> Result<(u32, OwnedFd)> {
        match self.ask(Request::Spawn { id: id.into(), shape }, vec![listener, record]).await? {
            (Reply::Spawned { pid }, Some(pidfd)) => Ok((pid, pidfd)),
            (other, _) => bail!("the zygote answered a spawn with {other:?}"),
        }
    }

    /// Workers have other uids, so the daemon cannot signal them itself.
    pub fn kill(&self, id: &str) {
        drop(self.ask(Request::Kill { id: id.into() }, Vec::new()));
    }

    /// Each living worker's id and pid. Kills that were asked for earlier have been sent.
    pub async fn list(&self) -> Result<Vec<(String, u32)>> {
        match outlasting_restarts(|| self.ask(Request::List, Vec::new())).await? {
            (Reply::Workers(workers), _) => Ok(workers),
            (other, _) => bail!("the zygote answered a list with {other:?}"),
        }
    }
}

/// `kept` gets the socket back only after a whole exchange.
async fn exchange(
    path: &Path,
    kept: &mut Option<AsyncFd<OwnedFd>>,
    request: &Request,
    handed: Vec<OwnedFd>,
    buffer: &mut [u8],
) -> Result<Answer> {
    let packet = frame::encode(&(VERSION, request));
    let send = |socket: &AsyncFd<OwnedFd>| {
        fds::send(socket, &packet, &handed.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    };
    // A send fails if the zygote has restarted since the last one, and then nothing was delivered.
    let socket = match kept.take().filter(|socket| send(socket).is_ok()) {
        Some(socket) => socket,
        None => {
            let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
            let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
            connect(&socket, &SocketAddrUnix::new(path)?).with_context(|| path.display().to_string())?;
            let socket = crate::watch_readable(socket)?;
            send(&socket)?;
            socket
        }
    };
    drop(handed);
    let (mut received, mut decoder) = (Vec::new(), Decoder::default());
    let length =
        socket.async_io(Interest::READABLE, |socket| fds::receive(socket, buffer, &mut received)).await;
    let length = match length {
        Ok(0) => bail!(Stopped),
        Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => bail!(Stopped),
        length => length?,
    };
    decoder.push(&buffer[..length]);
    let reply = decoder.pop()?.context("its reply is cut short")?;
    *kept = Some(socket);
    Ok((reply, received.pop()))
}
