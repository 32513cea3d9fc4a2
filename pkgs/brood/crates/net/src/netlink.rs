//! Just enough of netfilter's netlink for the jobs that must not cost a process each.

use anyhow::{Context, Result};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::{NETFILTER, SocketAddrNetlink};
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};
use std::os::fd::OwnedFd;

pub const ACK: u16 = 0x4;
pub const DUMP: u16 = 0x300;
pub const CREATE: u16 = 0x400;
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
        Attributes(self.body.get(SUBHEADER..).unwrap_or_default())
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

    pub fn has_text(self, kind: u16, text: &str) -> bool {
        self.get(kind).is_some_and(|it| it.0.strip_suffix(b"\0") == Some(text.as_bytes()))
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
        let socket =
            socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(NETFILTER))
                .context("cannot open a netfilter socket; is the module nfnetlink loaded?")?;
        Ok(Self { socket, buffer: vec![0; BUFFER] })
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
                if let ERROR | DONE = message.kind {
                    let code = message.body.first_chunk().map_or(0, |&code| i32::from_ne_bytes(code));
                    return if code < 0 { Err(Errno::from_raw_os_error(-code)) } else { Ok(()) };
                }
                each(message);
            }
        }
    }
}
