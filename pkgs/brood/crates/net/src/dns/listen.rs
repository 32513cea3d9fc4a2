//! Takes guests' queries, within each guest's share, and answers them.

use super::message::{Query, Transport};
use super::parent::Parent;
use super::question::{Question, Verdict};
use super::upstream::{self, read_framed, write_framed};
use anyhow::{Context, Result};
use rustix::net::sockopt;
use simple_dns::RCODE;
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

const MAX_QUERY: usize = 1232;
/// For one guest, and for all together.
const MAX_IN_FLIGHT: [usize; 2] = [64, 8192];
const MAX_CONNECTIONS: [usize; 2] = [8, 2048];
/// One packet can carry many queries over TCP, so the filter's rate does not bound them.
const QUERIES_PER_CONNECTION: usize = 64;
const TCP_PATIENCE_MS: u32 = 5000;

struct Shares {
    limit: usize,
    /// The filter checks source addresses, so there are no more of these than slots.
    of_guests: HashMap<Ipv4Addr, Arc<Semaphore>>,
    of_all: Arc<Semaphore>,
}

impl Shares {
    fn new([limit, total]: [usize; 2]) -> Self {
        Self { limit, of_guests: HashMap::new(), of_all: Arc::new(Semaphore::new(total)) }
    }

    fn take(&mut self, from: SocketAddr) -> Option<(Ipv4Addr, [OwnedSemaphorePermit; 2])> {
        let IpAddr::V4(guest) = from.ip() else { return None };
        let own = self.of_guests.entry(guest).or_insert_with(|| Arc::new(Semaphore::new(self.limit)));
        Some((guest, [own.clone().try_acquire_owned().ok()?, self.of_all.clone().try_acquire_owned().ok()?]))
    }
}

/// What is over a limit is dropped, so the guest asks again later.
pub async fn serve(parent: Parent, udp: UdpSocket, tcp: TcpListener) -> Result<()> {
    // Or a dead guest's answer would be sent again and again, until its address is another's.
    sockopt::set_tcp_user_timeout(&tcp, TCP_PATIENCE_MS)?;
    let parent = Arc::new(parent);
    let udp = Arc::new(udp);
    let mut buffer = [0; MAX_QUERY];
    let mut queries = Shares::new(MAX_IN_FLIGHT);
    let mut connections = Shares::new(MAX_CONNECTIONS);
    loop {
        let parent = parent.clone();
        let sender = udp.clone();
        tokio::select! {
            received = udp.recv_from(&mut buffer) => {
                let (length, from) = received.context("cannot receive queries")?;
                let Some((guest, share)) = queries.take(from) else { continue };
                let query = buffer[..length].to_vec();
                tokio::spawn(async move {
                    let _share = share;
                    let answer = answer(&parent, guest, &query, Transport::Udp).await?;
                    sender.send_to(&answer, from).await.ok()
                });
            }
            accepted = tcp.accept() => {
                let (stream, from) = match accepted {
                    Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => continue,
                    accepted => accepted.context("cannot accept a guest's connection")?,
                };
                let Some((guest, share)) = connections.take(from) else { continue };
                tokio::spawn(async move {
                    let _share = share;
                    converse(&parent, guest, stream).await
                });
            }
        }
    }
}

async fn converse(parent: &Parent, guest: Ipv4Addr, mut stream: TcpStream) -> Option<()> {
    let patience = Duration::from_millis(TCP_PATIENCE_MS.into());
    for _ in 0..QUERIES_PER_CONNECTION {
        let query = timeout(patience, read_framed(&mut stream, MAX_QUERY)).await.ok()?.ok()?;
        let answer = answer(parent, guest, &query, Transport::Tcp).await?;
        timeout(patience, write_framed(&mut stream, &answer)).await.ok()?.ok()?;
    }
    Some(())
}

async fn answer(parent: &Parent, guest: Ipv4Addr, bytes: &[u8], transport: Transport) -> Option<Vec<u8>> {
    let query = match Query::parse(bytes) {
        Ok(query) => query,
        Err(complaint) => return complaint,
    };
    let ask = |since, addresses| parent.ask(Question { guest, since, name: query.name.clone(), addresses });
    // Not REFUSED, after which musl waits for its whole timeout.
    let forbidden = || query.empty_answer(RCODE::NameError);
    let since = match ask(None, Vec::new()).await? {
        Verdict::Allowed { since } => since,
        Verdict::Members(addresses) => return query.answer_with(addresses, transport),
        Verdict::Forbidden => return forbidden(),
        Verdict::Gone => return None,
    };
    if query.is_for_ipv6() {
        return query.empty_answer(RCODE::NoError);
    }
    let (bytes, addresses) = match upstream::forward(&query, transport).await {
        Some(answer) => (answer.bytes, answer.addresses),
        None => (query.empty_answer(RCODE::ServerFailure)?, Vec::new()),
    };
    match ask(Some(since), addresses).await? {
        Verdict::Allowed { .. } => Some(bytes),
        Verdict::Members(addresses) => query.answer_with(addresses, transport),
        Verdict::Forbidden => forbidden(),
        Verdict::Gone => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_at_its_limit_leaves_room_for_others() {
        let mut shares = Shares::new([2, 3]);
        let mut take = |guest| shares.take(([198, 18, 0, guest], 1000).into());
        let held = [2, 2, 2, 3, 4].map(&mut take);
        assert_eq!(held.each_ref().map(Option::is_some), [true, true, false, true, false]);
        drop(held);
        assert!(take(2).is_some());
    }
}
