//! Starts the resolver, tells it which names a guest may resolve, and hears what they resolved to. The resolver
//! reads guests' packets, so what it sends is checked.

use crate::backlog::Urgency;
use crate::dns::{MAX_ADDRESSES, Question, Verdict};
use crate::layout::{Slot, in_namespace};
use crate::reach::DEFAULT;
use crate::state::{Shared, State};
use anyhow::{Context, Result, ensure};
use brood_wire::fds;
use brood_wire::frame::{self, Decoder};
use brood_wire::net::GATEWAY;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const MAX_NAME: usize = 253;
/// A resolver that reads nothing for this long is replaced, since it holds up the filter.
const PATIENCE: Duration = Duration::from_secs(5);
/// All guests share the socket, and each may send a burst.
const UDP_QUEUE: usize = 4 << 20;

pub struct Resolver {
    process: Child,
    link: UnixStream,
}

impl Resolver {
    pub fn start() -> Result<Self> {
        let (udp, tcp) = in_namespace(|| {
            let bind = || anyhow::Ok((UdpSocket::bind((GATEWAY, 53))?, TcpListener::bind((GATEWAY, 53))?));
            bind().with_context(|| format!("cannot listen on {GATEWAY}:53; is another brood-net running?"))
        })?;
        rustix::net::sockopt::set_socket_recv_buffer_size_force(&udp, UDP_QUEUE)?;
        let (link, theirs) = UnixStream::pair()?;
        link.set_write_timeout(Some(PATIENCE))?;
        fds::send(&link, &[0], &[udp.as_fd(), tcp.as_fd()])?;
        let process = Command::new("/proc/self/exe")
            .arg0("brood-net")
            .arg("resolve")
            .env_clear()
            .stdin(OwnedFd::from(theirs))
            .spawn()
            .context("cannot start the resolver")?;
        Ok(Self { process, link })
    }

    pub fn answer(mut self, shared: &Shared) -> Result<()> {
        let writer = Arc::new(Mutex::new(self.link.try_clone()?));
        let mut decoder = Decoder::default();
        let mut buffer = [0; 4096];
        loop {
            let length = self.link.read(&mut buffer).context("cannot hear the resolver")?;
            ensure!(length > 0, "the resolver has ended or hung ({:?})", self.process.try_wait());
            decoder.push(&buffer[..length]);
            while let Some((ticket, question)) = decoder.pop::<(u64, Question)>()? {
                let writer = writer.clone();
                judge(&question, shared, move |verdict| {
                    let mut link = writer.lock().expect("a panic ends the process");
                    if link.write_all(&frame::encode(&(ticket, verdict))).is_err() {
                        // The reader then reports it.
                        let _ = link.shutdown(Shutdown::Both);
                    }
                })?;
            }
        }
    }
}

fn judge(question: &Question, shared: &Shared, tell: impl FnOnce(Verdict) + Send + 'static) -> Result<()> {
    let Question { guest, since, name, addresses } = question;
    ensure!(name.len() <= MAX_NAME && addresses.len() <= MAX_ADDRESSES, "the resolver broke its limits");
    let mut guard = shared.lock();
    let state = &mut *guard;
    let slot = Slot::of_address(*guest);
    let members = slot.and_then(|slot| members_called(state, slot, name)).unwrap_or_default();
    let found = slot.and_then(|slot| Some((slot, state.guests.get_mut(&slot)?)));
    let verdict = match found.filter(|(_, guest)| since.is_none_or(|since| since == guest.since)) {
        None => Verdict::Gone,
        Some(_) if !members.is_empty() => Verdict::Members(members),
        Some((_, guest)) if !guest.policy().resolves(name) => Verdict::Forbidden,
        Some((slot, guest)) => {
            let verdict = Verdict::Allowed { since: guest.since };
            let is_news = addresses.iter().filter(|&&address| guest.learn(name, address)).count() > 0;
            let in_force = state.in_force.get(&slot).unwrap_or(&DEFAULT);
            let is_closed = |&address| DEFAULT.contains(address) && !in_force.contains(address);
            let must_open = guest.policy().allow.has_name(name) && addresses.iter().any(is_closed);
            if is_news || must_open {
                state.note_change(slot, Urgency::Paced);
                shared.for_filter.notify_one();
            }
            // The guest connects as soon as it has the answer.
            if must_open {
                state.backlog.wait_for(slot, Box::new(move |_| tell(verdict)));
                return Ok(());
            }
            verdict
        }
    };
    drop(guard);
    tell(verdict);
    Ok(())
}

/// Of the asker's private network, and only those that the filter already lets it reach.
fn members_called(state: &State, asker: Slot, alias: &str) -> Option<Vec<Ipv4Addr>> {
    let network = state.network_of(asker)?;
    let is_in_force = |slot: &Slot| state.joined.get(slot) == Some(&network.number);
    Some(network.called(alias).filter(is_in_force).map(Slot::address).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guest::Guest;
    use crate::private::Membership;
    use brood_api::Network;

    #[test]
    fn an_alias_resolves_under_any_policy_but_only_in_its_network() {
        let shared = Shared::default();
        for (slot, network, alias) in [(0, "x", "web"), (1, "x", "DB"), (2, "x", "db"), (3, "y", "other")] {
            let mut guest = Guest::new(slot.to_string());
            let slot = Slot(slot);
            let mut state = shared.lock();
            guest.set_network(Network { enabled: false, ..Network::default() }).unwrap();
            state.guests.insert(slot, guest);
            state.join(slot, Membership::new(network.into(), vec![alias.into()]).unwrap()).unwrap();
            let number = state.network_of(slot).unwrap().number;
            state.joined.insert(slot, number);
        }
        let ask = |slot, name: &str| {
            let (told, verdict) = std::sync::mpsc::channel();
            let question = Question {
                guest: Slot(slot).address(),
                since: None,
                name: name.into(),
                addresses: Vec::new(),
            };
            judge(&question, &shared, move |verdict| told.send(verdict).unwrap()).unwrap();
            verdict.try_recv().unwrap()
        };
        assert_eq!(ask(0, "db"), Verdict::Members(vec![Slot(1).address(), Slot(2).address()]));
        assert_eq!([ask(3, "db"), ask(0, "other"), ask(0, "db.test")], [const { Verdict::Forbidden }; 3]);
        shared.lock().leave(Slot(1));
        assert_eq!(ask(0, "db"), Verdict::Members(vec![Slot(2).address()]));
    }

    #[test]
    fn an_answer_waits_for_its_address_and_never_reaches_a_later_guest() {
        let shared = Shared::default();
        let mut guest = Guest::new("a".into());
        guest.set_network(Network { allow: vec!["a.test".into()], ..Network::default() }).unwrap();
        let since = guest.since;
        shared.lock().in_force.insert(Slot(0), guest.reach());
        shared.lock().guests.insert(Slot(0), guest);
        let (told, verdicts) = std::sync::mpsc::channel();
        let ask = |since, name: &str, addresses: &[[u8; 4]]| {
            let told = told.clone();
            let addresses = addresses.iter().map(|&it| it.into()).collect();
            let question = Question { guest: Slot(0).address(), since, name: name.into(), addresses };
            judge(&question, &shared, move |verdict| told.send(verdict).unwrap()).unwrap();
            verdicts.try_recv().ok()
        };
        assert_eq!(ask(None, "b.test", &[]), Some(Verdict::Forbidden));
        assert_eq!(ask(None, "a.test", &[]), Some(Verdict::Allowed { since }));
        assert_eq!(ask(Some(since - 1), "a.test", &[[203, 0, 113, 1]]), Some(Verdict::Gone));
        assert_eq!(shared.lock().backlog.slots().count(), 0);
        assert_eq!(ask(Some(since), "a.test", &[[203, 0, 113, 1]]), None);
        shared.lock().backlog.remove(Slot(0)).pop().unwrap()(&Ok(()));
        assert_eq!(verdicts.try_recv(), Ok(Verdict::Allowed { since }));
    }
}
