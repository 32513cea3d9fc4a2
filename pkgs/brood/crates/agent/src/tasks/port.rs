//! A connection to a server in the guest.

use super::stream::begin;
use crate::etc::OWN_NAME_ADDRESS;
use brood_wire::command::CHUNK;
use brood_wire::net::GATEWAY;
use rustix::event::{PollFd, PollFlags, poll};
use std::fs::File;
use std::io::{ErrorKind, Read, Result, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpStream, UdpSocket};

/// Tries each of the guest's own addresses, since a server may be bound to just one.
fn connect(port: u16) -> Result<TcpStream> {
    let at = |address: IpAddr| TcpStream::connect((address, port));
    at(Ipv4Addr::LOCALHOST.into()).or_else(|first_error| {
        at(Ipv6Addr::LOCALHOST.into())
            .or_else(|_| at(OWN_NAME_ADDRESS.into()))
            .or_else(|_| at(outward_address()?))
            .or(Err(first_error))
    })
}

/// The address of eth0. Connecting a UDP socket sends nothing, and only has the kernel choose the source.
fn outward_address() -> Result<IpAddr> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect((GATEWAY, 53))?;
    Ok(socket.local_addr()?.ip())
}

/// Ends when the server closes its side.
pub fn relay(port: u16, mut input: &File, out: &mut File) -> Result<()> {
    let mut server = connect(port)?;
    server.set_nodelay(true)?;
    server.set_nonblocking(true)?;
    begin(out)?;
    let mut up = vec![0; CHUNK];
    let mut down = vec![0; CHUNK];
    let mut unsent = 0..0;
    let mut input_is_open = true;
    loop {
        // A server may answer before it has read everything, so a full socket must not keep us from reading it.
        let writing = if unsent.is_empty() { PollFlags::empty() } else { PollFlags::OUT };
        let mut fds = vec![PollFd::new(&server, PollFlags::IN | writing)];
        fds.extend((unsent.is_empty() && input_is_open).then(|| PollFd::new(input, PollFlags::IN)));
        poll(&mut fds, None)?;
        if fds.get(1).is_some_and(|fd| !fd.revents().is_empty()) {
            unsent = 0..input.read(&mut up)?;
            if unsent.is_empty() {
                input_is_open = false;
                let _ = server.shutdown(Shutdown::Write);
            }
        }
        if !unsent.is_empty() {
            match server.write(&up[unsent.clone()]) {
                Ok(length) => unsent.start += length,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => {
                    unsent = 0..0;
                    input_is_open = false;
                }
            }
        }
        match server.read(&mut down) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            length => out.write_all(&down[..length?])?,
        }
    }
}
