//! Answers the daemon. Nothing here waits for the filter.

use crate::backlog::{Urgency, Waiter};
use crate::guest::Guest;
use crate::keeper::LOW_SPARES;
use crate::layout::{LINK_MTU, STATE_FOLDER, Slot};
use crate::private::Membership;
use crate::state::{Shared, State};
use anyhow::{Context, Result, bail, ensure};
use brood_wire::fds;
use brood_wire::frame::{self, Decoder};
use brood_wire::net::{Interface, MAX_PACKET, Reply, Request, VERSION};
use brood_wire::zygote::is_worker_id;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with, sockopt};
use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

/// Connections whose request has not come yet. Further ones wait in the socket's queue.
const MAX_SILENT: usize = 256;
const SPARE_PATIENCE: Duration = Duration::from_secs(30);
/// Set aside for documentation, so only a default route leads to it.
const FAR_AWAY: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const MTU_WITH_NO_ROUTE: u32 = 1500;

pub fn serve(listener: &OwnedFd, shared: &Shared) -> Result<()> {
    let mut clients = Vec::<OwnedFd>::new();
    let mut packet = vec![0; MAX_PACKET];
    loop {
        let watched = clients.iter().chain((clients.len() < MAX_SILENT).then_some(listener));
        let mut fds = Vec::from_iter(watched.map(|fd| PollFd::new(fd, PollFlags::IN)));
        match poll(&mut fds, None) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => bail!("poll: {error}"),
        }
        let mut ready = Vec::from_iter(fds.iter().map(|fd| !fd.revents().is_empty())).into_iter();
        for client in clients.extract_if(.., |_| ready.next() == Some(true)) {
            if let Err(error) = answer(&client, &mut packet, shared) {
                reply(&client, &Reply::Failed(format!("{error:#}")), &[]);
            }
        }
        if ready.next() == Some(true) {
            clients.push(accept_with(listener, SocketFlags::CLOEXEC).context("cannot accept a connection")?);
        }
    }
}

fn answer(client: &OwnedFd, packet: &mut [u8], shared: &Shared) -> Result<()> {
    let length = fds::receive(client, packet, &mut Vec::new())?;
    if length == 0 {
        return Ok(());
    }
    let mut decoder = Decoder::default();
    decoder.push(&packet[..length]);
    let (version, request): (u32, Request) = decoder.pop()?.context("a short request")?;
    ensure!(
        version == VERSION,
        "the daemon speaks version {version}, and brood-net {VERSION}; restart brood-net.service"
    );
    let (Request::Attach { id }
    | Request::SetPolicy { id, .. }
    | Request::Names { id }
    | Request::Remind { id, .. }
    | Request::Join { id, .. }
    | Request::SetOwner { id, .. }) = &request;
    ensure!(is_worker_id(id), "the request's id is not a worker's");
    match request {
        Request::Attach { id } => attach(client, id, shared),
        Request::SetPolicy { id, network } => {
            change(client, &id, shared, |state, slot| guest(state, slot).set_network(network.into()))
        }
        Request::Remind { id, names } => change(client, &id, shared, |state, slot| {
            let guest = guest(state, slot);
            names.iter().for_each(|it| _ = guest.learn(&it.name, it.address));
            Ok(())
        }),
        Request::Join { id, network, aliases } => change(client, &id, shared, |state, slot| {
            shared.for_keeper.notify_one();
            state.join(slot, Membership::new(network, aliases)?)
        }),
        Request::SetOwner { id, owner } => {
            set_owner(&id, owner, shared);
            reply(client, &Reply::Done, &[]);
            Ok(())
        }
        Request::Names { id } => {
            let state = shared.lock();
            let names = state.guests[&find(&state, &id)?].names();
            drop(state);
            reply(client, &Reply::Names(names), &[]);
            Ok(())
        }
    }
}

fn reply(client: &OwnedFd, reply: &Reply, fds: &[BorrowedFd]) {
    if let Err(error) = fds::send(client, &frame::encode(reply), fds) {
        eprintln!("cannot answer the daemon with {reply:?}: {error}");
    }
}

fn attach(client: &OwnedFd, id: String, shared: &Shared) -> Result<()> {
    let guest = Guest::new(id);
    let mtu = uplink_mtu().map_or(MTU_WITH_NO_ROUTE, |mtu| mtu.min(LINK_MTU));
    let mut state = shared.lock();
    if state.spares.len() <= LOW_SPARES {
        state.wants_spares = true;
        shared.for_keeper.notify_one();
        drop(state);
        state = shared.lock_when(&shared.for_server, SPARE_PATIENCE, |state| !state.spares.is_empty());
    }
    let taken = state.guests.len();
    let slot = state
        .spares
        .front()
        .with_context(|| format!("no tap came free, with {taken} in use; remove some sandboxes"))?
        .slot;
    guest.save(STATE_FOLDER.as_ref(), slot)?;
    state.add_guest(slot, guest);
    state.attaches_since_look += 1;
    let tap = state.spares.pop_front().expect("it was there just now");
    drop(state);
    reply(client, &Reply::Attached(Interface { address: slot.address(), mtu }), &[tap.fd.as_fd()]);
    Ok(())
}

fn set_owner(id: &str, owner: String, shared: &Shared) {
    let mut state = shared.lock();
    // The request comes late, so the worker may have ended.
    if let Some(slot) = state.slot_of(id) {
        guest(&mut state, slot).owner = Some(owner);
        // Only its file is behind.
        state.note_change(slot, Urgency::Paced);
        shared.for_filter.notify_one();
    }
}

/// Connecting a UDP socket looks up the route, and sends nothing.
fn uplink_mtu() -> Option<u32> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
    socket.connect((FAR_AWAY, 9)).ok()?;
    sockopt::ip_mtu(&socket).ok()
}

fn find(state: &State, id: &str) -> Result<Slot> {
    state.slot_of(id).with_context(|| format!("worker {id} has no tap"))
}

fn guest(state: &mut State, slot: Slot) -> &mut Guest {
    state.guests.get_mut(&slot).expect("it was found under this lock")
}

/// The answer goes out once the change is in force.
fn change(
    client: &OwnedFd,
    id: &str,
    shared: &Shared,
    change: impl FnOnce(&mut State, Slot) -> Result<(), String>,
) -> Result<()> {
    let client = client.try_clone()?;
    let mut state = shared.lock();
    let slot = find(&state, id)?;
    if let Err(why) = change(&mut state, slot) {
        reply(&client, &Reply::Refused(why), &[]);
        return Ok(());
    }
    let waiter: Waiter = Box::new(move |outcome| match outcome {
        Ok(()) => reply(&client, &Reply::Done, &[]),
        Err(error) => reply(&client, &Reply::Failed(format!("{error:#}")), &[]),
    });
    state.note_change(slot, Urgency::Urgent);
    state.backlog.wait_for(slot, waiter);
    drop(state);
    shared.for_filter.notify_one();
    Ok(())
}
