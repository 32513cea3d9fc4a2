//! One exchange with `brood-net`, on a connection of its own.

use crate::error::{Context, Result};
use crate::host::settings::LiveSettings;
use crate::refuse;
use crate::support::watch_readable;
use brood_wire::fds;
use brood_wire::frame::{self, Decoder};
use brood_wire::net::{MAX_PACKET, Reply, Request, VERSION};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, connect, socket_with};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::Path;
use tokio::io::Interest;

/// How many of `brood-net`'s restarts one request outlasts.
const MAX_HANG_UPS: usize = 2;
/// Only a list of names is longer.
const USUAL_REPLY_BYTES: usize = 16 << 10;

type Answer = (Reply, Option<OwnedFd>);

/// No request does harm when it is carried out twice, so one is sent again if `brood-net` hangs up.
pub async fn ask(settings: &LiveSettings, request: Request) -> Result<Answer> {
    let reply_bytes = if matches!(request, Request::Names { .. }) { MAX_PACKET } else { USUAL_REPLY_BYTES };
    let packet = frame::encode(&(VERSION, request));
    let config = &settings.now().config;
    let tries = async {
        for _ in 0..=MAX_HANG_UPS {
            if let Some(answer) = exchange(&config.net_socket, &packet, reply_bytes).await? {
                return Ok(answer);
            }
        }
        refuse!(Internal, "brood-net keeps stopping; see `journalctl -u brood-net`")
    };
    let answer = tokio::time::timeout(config.ready_timeout, tries).await;
    answer.ok().context("brood-net does not answer; see `journalctl -u brood-net`")?
}

/// `None` if it hung up.
async fn exchange(path: &Path, packet: &[u8], reply_bytes: usize) -> Result<Option<Answer>> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    connect(&socket, &SocketAddrUnix::new(path)?)
        .with_context(|| format!("cannot reach {}", path.display()))?;
    let mut buffer = vec![0; reply_bytes];
    let mut handed = Vec::new();
    let send_and_receive = async {
        fds::send(&socket, packet, &[])?;
        let receive = |socket: &OwnedFd| fds::receive(socket, &mut buffer, &mut handed);
        watch_readable(socket)?.async_io(Interest::READABLE, receive).await
    };
    let length = match send_and_receive.await {
        Ok(0) => return Ok(None),
        Err(error) if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
            return Ok(None);
        }
        length => length?,
    };
    let mut decoder = Decoder::default();
    decoder.push(&buffer[..length]);
    let reply = decoder.pop()?.context("its reply is cut short")?;
    Ok(Some((reply, handed.pop())))
}
