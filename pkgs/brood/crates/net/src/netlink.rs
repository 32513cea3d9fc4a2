//! Just enough of netlink for the jobs that must not cost a process each.

use anyhow::{Context, Result};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SocketFlags, SocketType, bind, getsockname, recv, socket_with,
    sockopt,
};
use std::os::fd::{AsRawFd, OwnedFd};

pub const ACK: u16 = 0x4;
pub const DUMP: u16 = 0x300;
pub const CREATE: u16 = 0x400;
pub const APPEND: u16 = 0x800;
/// Where a message has the port of the socket whose request caused it.
pub const PORT_OFFSET: u32 = 12;
pub const NFTABLES: u16 = 10;
const REQUEST: u16 = 0x1;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const NESTED: u16 = 0x8000;
const HEADER: usize = 16;
/// The family, version and resource that start each of netfilter's messages.
const SUBHEADER: usize = 4;
/// The kernel sends no more than half of this at once.
const BUFFER: usize = 64 << 10;
const EVENT_QUEUE: usize = 4 << 20;

/// It stays in the namespace where it was opened.
pub struct Netlink {
    socket: OwnedFd,
    buffer: Vec<u8>,
}

pub struct Message<'a> {
    pub kind: u16,
    body: &'a [u8],
}

impl<'a> Message<'a> {
    pub fn attributes(&self) -> Attributes<'a> {
        self.attributes_after(SUBHEADER)
    }

    pub fn attributes_after(&self, subheader: usize) -> Attributes<'a> {
        Attributes(self.body.get(subheader..).unwrap_or_default())
    }

    /// How a request went, if this message says so.
    fn verdict(&self) -> Option<rustix::io::Result<()>> {
        let (ERROR | DONE) = self.kind else { return None };
        let code = self.body.first_chunk().map_or(0, |&code| i32::from_ne_bytes(code));
        Some(if code < 0 { Err(Errno::from_raw_os_error(-code)) } else { Ok(()) })
    }
}

#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn all(self) -> impl Iterator<Item = (u16, Self)> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let &[a, b, c, d] = rest.first_chunk()?;
            let length = usize::from(u16::from_ne_bytes([a, b]));
            let value = rest.get(4..length)?;
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            Some((u16::from_ne_bytes([c, d]) & !NESTED, Self(value)))
        })
    }

    pub fn get(self, kind: u16) -> Option<Self> {
        self.all().find(|it| it.0 == kind).map(|it| it.1)
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.get(kind)?.0.try_into().ok()
    }

    pub fn text(self, kind: u16) -> Option<&'a str> {
        str::from_utf8(self.get(kind)?.0.strip_suffix(b"\0")?).ok()
    }

    pub fn has_text(self, kind: u16, text: &str) -> bool {
        self.text(kind) == Some(text)
    }
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).expect("our attributes are small");
    let mut bytes = [&length.to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub fn text(kind: u16, text: &str) -> Vec<u8> {
    attribute(kind, &[text.as_bytes(), b"\0"].concat())
}

pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NESTED, &attributes.concat())
}

pub fn message(kind: u16, flags: u16, family: u8, resource: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    let attributes = attributes.concat();
    let length = u32::try_from(HEADER + SUBHEADER + attributes.len()).expect("our messages are small");
    let header = [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &(flags | REQUEST).to_ne_bytes(), &[0; 8]];
    [&header.concat()[..], &[family, 0], &resource.to_be_bytes(), &attributes].concat()
}

pub fn messages(mut rest: &[u8]) -> impl Iterator<Item = Message<'_>> {
    std::iter::from_fn(move || {
        let &[a, b, c, d, e, f] = rest.first_chunk()?;
        let length = u32::from_ne_bytes([a, b, c, d]) as usize;
        let body = rest.get(HEADER..length)?;
        rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some(Message { kind: u16::from_ne_bytes([e, f]), body })
    })
}

impl Netlink {
    pub fn open() -> Result<Self> {
        Self::open_for(Some(NETFILTER))
            .context("cannot open a netfilter socket; is the module nfnetlink loaded?")
    }

    pub fn open_for_links() -> Result<Self> {
        Self::open_for(None).context("cannot open a routing socket")
    }

    fn open_for(protocol: Option<Protocol>) -> rustix::io::Result<Self> {
        let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
        Ok(Self { socket, buffer: vec![0; BUFFER] })
    }

    /// Makes room for a batch of that many bytes, and returns the socket's port.
    pub fn bind_for_batches(&self, size: usize) -> rustix::io::Result<u32> {
        sockopt::set_socket_send_buffer_size_force(&self.socket, size)?;
        bind(&self.socket, &SocketAddrNetlink::new(0, 0))?;
        Ok(SocketAddrNetlink::try_from(getsockname(&self.socket)?)?.pid())
    }

    /// Has the kernel drop each datagram whose word at `offset` is `value` in the bits of `mask`.
    pub fn ignore(&self, offset: u32, mask: u32, value: u32) -> rustix::io::Result<()> {
        let step = |code: u32, k, skip_if_false| {
            let code = code.try_into().expect("BPF's codes have 16 bits");
            libc::sock_filter { code, k, jt: 0, jf: skip_if_false }
        };
        // BPF reads words in the network's byte order, and netlink has them in the host's.
        let mut steps = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, offset, 0),
            step(libc::BPF_ALU | libc::BPF_AND, mask.to_be(), 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, value.to_be(), 1),
            step(libc::BPF_RET, 0, 0),
            step(libc::BPF_RET, u32::MAX, 0),
        ];
        let len = steps.len().try_into().expect("there are few steps");
        let program = libc::sock_fprog { len, filter: steps.as_mut_ptr() };
        let size = size_of_val(&program).try_into().expect("it is small");
        let socket = self.socket.as_raw_fd();
        // SAFETY: the kernel copies the program and its steps, which both outlive the call.
        let result = unsafe {
            libc::setsockopt(
                socket,
                libc::SOL_SOCKET,
                libc::SO_ATTACH_FILTER,
                (&raw const program).cast(),
                size,
            )
        };
        if result < 0 {
            return Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL));
        }
        Ok(())
    }

    pub fn subscribe(&self, group: u32) -> rustix::io::Result<()> {
        sockopt::set_socket_recv_buffer_size_force(&self.socket, EVENT_QUEUE)?;
        bind(&self.socket, &SocketAddrNetlink::new(0, 1 << (group - 1)))
    }

    pub fn receive(&mut self) -> rustix::io::Result<impl Iterator<Item = Message<'_>>> {
        let length = retry_on_intr(|| rustix::io::read(&self.socket, &mut self.buffer[..]))?;
        Ok(messages(&self.buffer[..length]))
    }

    /// Sends a request that is a dump or asks for an acknowledgement, and reads up to the first verdict.
    pub fn ask(&mut self, request: &[u8], mut each: impl FnMut(Message)) -> rustix::io::Result<()> {
        rustix::io::write(&self.socket, request)?;
        loop {
            for message in self.receive()? {
                if let Some(verdict) = message.verdict() {
                    return verdict;
                }
                each(message);
            }
        }
    }

    /// Sends a batch whose last request asks for an acknowledgement, and returns its first failure.
    pub fn send_batch(&mut self, batch: &[u8]) -> rustix::io::Result<()> {
        rustix::io::write(&self.socket, batch)?;
        // The kernel has queued all its answers by now. None may be left for the next request.
        let mut verdicts = Vec::new();
        loop {
            match recv(&self.socket, &mut self.buffer[..], RecvFlags::DONTWAIT) {
                Ok((length, _)) => {
                    verdicts.extend(messages(&self.buffer[..length]).filter_map(|it| it.verdict()))
                }
                Err(Errno::AGAIN) => break,
                // Some of many failures did not fit the queue.
                Err(Errno::NOBUFS) => verdicts.push(Err(Errno::NOBUFS)),
                Err(error) => return Err(error),
            }
        }
        if verdicts.is_empty() {
            return Err(Errno::PROTO);
        }
        verdicts.into_iter().collect()
    }
}
