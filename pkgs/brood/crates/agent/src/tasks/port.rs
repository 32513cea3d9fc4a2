//! A connection to a server on the loopback.

use super::stream::begin;
use brood_wire::command::CHUNK;
use rustix::event::{PollFd, PollFlags, poll};
use std::fs::File;
use std::io::{ErrorKind, Read, Result, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpStream};

/// Ends when the server closes its side.
pub fn relay(port: u16, mut input: &File, out: &mut File) -> Result<()> {
    // A server for `localhost` may have picked either.
    let addresses = [IpAddr::V6(Ipv6Addr::LOCALHOST), IpAddr::V4(Ipv4Addr::LOCALHOST)];
    let [six, four] = addresses.map(|address| SocketAddr::new(address, port));
    let mut server = TcpStream::connect(four).or_else(|error| TcpStream::connect(six).or(Err(error)))?;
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
