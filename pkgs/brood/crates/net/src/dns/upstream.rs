//! Asks the host's name servers.

use super::message::{Answer, MAX_UDP_ANSWER, Query, Transport};
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};

const RESOLV_CONF: &str = "/etc/resolv.conf";
const MAX_RESOLV_CONF: u64 = 64 << 10;
/// As in libc.
const MAX_SERVERS: usize = 3;
/// A guest's libc waits for 5 seconds, by when the third server has been asked.
const PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE_WITH_LAST: Duration = Duration::from_secs(5);

/// None if no server has an answer.
pub async fn forward(query: &Query, transport: Transport) -> Option<Answer> {
    // Reading it each time costs little more than finding out whether it has changed.
    let mut text = Vec::new();
    std::fs::File::open(RESOLV_CONF).ok()?.take(MAX_RESOLV_CONF).read_to_end(&mut text).ok()?;
    ask_in_turn(&servers(&String::from_utf8_lossy(&text)), query, transport).await
}

fn servers(resolv_conf: &str) -> Vec<SocketAddr> {
    let server = |line: &str| {
        let mut words = line.split(['#', ';']).next()?.split_whitespace();
        let address = words.next().filter(|&word| word == "nameserver").and(words.next())?;
        // The second form takes an IPv6 address with a numeric scope.
        let plain = address.parse::<IpAddr>().map(|address| (address, 53).into());
        plain.or_else(|_| format!("[{address}]:53").parse()).ok()
    };
    resolv_conf.trim_start_matches('\u{feff}').lines().filter_map(server).take(MAX_SERVERS).collect()
}

async fn ask_in_turn(servers: &[SocketAddr], query: &Query, transport: Transport) -> Option<Answer> {
    for (index, &server) in servers.iter().enumerate() {
        let patience = if index + 1 == servers.len() { PATIENCE_WITH_LAST } else { PATIENCE };
        match tokio::time::timeout(patience, ask(server, query, transport)).await {
            Ok(Some(answer)) if !answer.is_failure() => return Some(answer),
            _ => {}
        }
    }
    None
}

async fn ask(server: SocketAddr, query: &Query, transport: Transport) -> Option<Answer> {
    // Whoever guesses the id and the port could forge an answer, and so open an address.
    let mut id = [0; 2];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty()).ok()?;
    let id = u16::from_ne_bytes(id);
    let request = query.for_upstream(id)?;
    if transport == Transport::Tcp {
        let mut stream = TcpStream::connect(server).await.ok()?;
        write_framed(&mut stream, &request).await.ok()?;
        return query.accept(id, &read_framed(&mut stream, u16::MAX.into()).await.ok()?);
    }
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await.ok()?;
    socket.connect(server).await.ok()?;
    socket.send(&request).await.ok()?;
    let mut buffer = [0; MAX_UDP_ANSWER as usize];
    loop {
        let length = socket.recv(&mut buffer).await.ok()?;
        if let Some(answer) = query.accept(id, &buffer[..length]) {
            return Some(answer);
        }
    }
}

pub async fn read_framed(stream: &mut TcpStream, limit: usize) -> io::Result<Vec<u8>> {
    let length = usize::from(stream.read_u16().await?);
    if length > limit {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resolv_conf_is_read_as_editors_leave_it() {
        let read = |text| Vec::from_iter(servers(text).iter().map(SocketAddr::to_string));
        assert_eq!(
            read(
                "\u{feff}nameserver 127.0.0.53\r\n#nameserver 192.0.2.1\r\nsearch 192.0.2.2\nnameserver\n\
                 nameserver nonsense\n\tnameserver\t::1;local\nnameserver fe80::1%2 # router\nnameserver 192.0.2.4"
            ),
            ["127.0.0.53:53", "[::1]:53", "[fe80::1%2]:53"]
        );
        assert!(read("").is_empty());
    }

    #[tokio::test]
    async fn a_server_that_is_silent_or_fails_gives_way_to_the_next() {
        let mut addresses = Vec::new();
        for code in [None, Some(2), Some(3)] {
            let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
            addresses.push(server.local_addr().unwrap());
            tokio::spawn(async move {
                let mut packet = [0; 512];
                while let Ok((length, from)) = server.recv_from(&mut packet).await {
                    let Some(code) = code else { continue };
                    packet[2] = 0x81;
                    packet[3] = code;
                    server.send_to(&packet[..length], from).await.unwrap();
                }
            });
        }
        let query = Query::parse(b"id\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01").unwrap();
        assert_eq!(ask_in_turn(&addresses, &query, Transport::Udp).await.unwrap().bytes[..4], *b"id\x81\x03");
        assert!(ask_in_turn(&addresses[1..2], &query, Transport::Udp).await.is_none());
    }
}
