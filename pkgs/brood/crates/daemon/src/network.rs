//! The daemon's side of `brood-net`, which owns the taps and the filter, and the checks on a policy.

use crate::error::{bad_request, refuse};
use crate::settings::Live;
use anyhow::{Context, Result, bail};
use brood_api::policy::Policy;
use brood_api::{Network, PrivateNetwork};
use brood_wire::fds;
use brood_wire::frame::{self, Decoder};
use brood_wire::net::{Interface, Learned, MAX_PACKET, Reply, Request, VERSION};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use std::io::ErrorKind;
use std::num::NonZeroU64;
use std::os::fd::OwnedFd;
use std::time::Duration;
use tokio::io::Interest;

/// How many of `brood-net`'s restarts one request outlasts.
const MAX_HANG_UPS: usize = 2;
/// The first keeps the request out of the way of a sandbox's first command. The others are for an update, in which
/// this daemon may start before the `brood-net` that knows the request.
const OWNER_DELAYS: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_secs(5), Duration::from_secs(120)];

pub struct Net(pub Live);

impl Net {
    /// A tap under the default policy, which goes back by itself when its worker ends.
    pub async fn attach(&self, id: &str) -> Result<(Interface, OwnedFd)> {
        match self.ask(Request::Attach { id: id.into() }).await.context("cannot get a tap")? {
            (Reply::Attached(interface), Some(tap)) => Ok((interface, tap)),
            (other, _) => bail!("brood-net answered {other:?}"),
        }
    }

    pub async fn set_policy(&self, id: &str, network: &Network) -> Result<()> {
        let request = Request::SetPolicy { id: id.into(), network: network.clone().into() };
        self.ask(request).await.map(drop).context("cannot apply the network policy")
    }

    /// Each key has its own names for networks, and so has the unix socket.
    pub async fn join(&self, id: &str, owner: Option<&str>, network: &PrivateNetwork) -> Result<()> {
        let PrivateNetwork { name, aliases } = network;
        let network = format!("{name}@{}", owner.unwrap_or_default());
        let request = Request::Join { id: id.into(), network, aliases: aliases.clone() };
        self.ask(request).await.map(drop).with_context(|| format!("cannot join the private network {name}"))
    }

    /// Counts the worker's connections against that key. Those that it has opened by then count too, so nobody waits
    /// for this.
    pub fn set_owner_soon(&self, id: &str, owner: Option<&str>) {
        let Some(owner) = owner.map(str::to_owned) else { return };
        let net = Self(self.0.clone());
        let id = id.to_owned();
        tokio::spawn(async move {
            let mut outcome = Ok(());
            for delay in OWNER_DELAYS {
                tokio::time::sleep(delay).await;
                outcome = net.ask(Request::SetOwner { id: id.clone(), owner: owner.clone() }).await.map(drop);
                if outcome.is_ok() {
                    break;
                }
            }
            if let Err(error) = outcome {
                tracing::warn!("cannot count the connections of {id} against the key {owner}: {error:#}");
            }
        });
    }

    pub async fn names(&self, id: &str) -> Result<Vec<Learned>> {
        match self.ask(Request::Names { id: id.into() }).await.context("cannot get its resolved names")? {
            (Reply::Names(names), _) => Ok(names),
            (other, _) => bail!("brood-net answered {other:?}"),
        }
    }

    pub async fn remind(&self, id: &str, names: Vec<Learned>) -> Result<()> {
        let request = Request::Remind { id: id.into(), names };
        self.ask(request).await.map(drop).context("cannot restore its resolved names")
    }

    /// No request does harm when it is carried out twice.
    async fn ask(&self, request: Request) -> Result<(Reply, Option<OwnedFd>)> {
        let longest = if matches!(request, Request::Names { .. }) { MAX_PACKET } else { 16 << 10 };
        let (config, packet) = (&self.0.now().config, frame::encode(&(VERSION, request)));
        let exchange = async {
            for _ in 0..=MAX_HANG_UPS {
                let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
                let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
                connect(&socket, &SocketAddrUnix::new(&config.net_socket)?)
                    .with_context(|| format!("cannot reach {}", config.net_socket.display()))?;
                let (mut buffer, mut handed, mut decoder) =
                    (vec![0; longest], Vec::new(), Decoder::default());
                let received = match fds::send(&socket, &packet, &[]) {
                    Ok(_) => {
                        let receive = |socket: &OwnedFd| fds::receive(socket, &mut buffer, &mut handed);
                        crate::watch_readable(socket)?.async_io(Interest::READABLE, receive).await
                    }
                    failed => failed,
                };
                match received {
                    Ok(0) => continue,
                    Err(error)
                        if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) =>
                    {
                        continue;
                    }
                    length => decoder.push(&buffer[..length?]),
                }
                return match decoder.pop()?.context("its reply is cut short")? {
                    Reply::Failed(why) => bail!(why),
                    Reply::Refused(why) => refuse!(Conflict, "{why}"),
                    reply => Ok((reply, handed.pop())),
                };
            }
            bail!("brood-net keeps stopping; see `journalctl -u brood-net`")
        };
        let answer = tokio::time::timeout(config.ready_timeout, exchange).await;
        answer.ok().context("brood-net does not answer; see `journalctl -u brood-net`")?
    }
}

/// Whether `brood-net` must hear of a change. The bandwidth is the worker's to limit.
pub fn filters_differ(a: &Network, b: &Network) -> bool {
    (a.enabled, &a.allow, &a.deny, a.connections) != (b.enabled, &b.allow, &b.deny, b.connections)
}

pub fn bytes_per_second(network: &Network) -> Option<NonZeroU64> {
    NonZeroU64::new(u64::from(network.mbit_per_second?) * 125_000)
}

/// Without `is_admin`, a policy may open no more of the private ranges than `granted` does.
pub fn check(network: &Network, granted: &Network, is_admin: bool) -> Result<()> {
    let [wanted, granted] = [network, granted].map(|it| Policy::parse(it).map_err(bad_request));
    let (wanted, granted) = (wanted?, granted?);
    let mut beyond =
        wanted.private_ranges().filter(|it| !granted.private_ranges().any(|open| open.contains(*it)));
    match beyond.next().filter(|_| !is_admin) {
        Some(range) => refuse!(Forbidden, "{range} is a private range, which only an admin key may allow"),
        None => Ok(()),
    }
}
