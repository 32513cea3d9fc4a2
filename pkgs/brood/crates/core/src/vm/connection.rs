//! The task that owns a worker's control connection, and routes what arrives to whoever waits.
//!
//! Reading and writing move to a bulk thread once the connection is heavy, and so do the worker's tunnels. So
//! [`ConnectionState`] must be right for several threads. Only the core's thread gives a worker its ending.

use super::claim::Claim;
use super::ending::Ending;
use crate::error::{Error, Result};
use crate::host::bulk::Flow;
use crate::refuse;
use crate::support::lock;
use brood_wire::command::{CHUNK, CommandId, Event, WINDOW};
use brood_wire::fds;
use brood_wire::frame::Decoder;
use brood_wire::worker::{FromWorker, Hello, Refusal, Reply, VERSION};
use std::collections::HashMap;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{AsyncReadExt, Interest, unix::AsyncFd};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Semaphore, SetOnce, mpsc, oneshot};

/// A frame and the files that go with it.
pub type Outgoing = (Vec<u8>, Vec<File>);

pub struct CommandRoute {
    pub events: mpsc::UnboundedSender<Event>,
    /// The room left in the stdin window. It is closed when the command ends.
    pub stdin_room: Arc<Semaphore>,
    /// How many bytes of stdin the worker has been sent, by any daemon.
    pub stdin_offset: u64,
}

impl Drop for CommandRoute {
    fn drop(&mut self) {
        self.stdin_room.close();
    }
}

#[derive(Default)]
pub struct Routes {
    pub calls: HashMap<u64, oneshot::Sender<Result<Reply, Refusal>>>,
    pub commands: HashMap<CommandId, CommandRoute>,
    pub next_call: u64,
    pub next_command: CommandId,
}

/// What a connection's task shares with the worker's clients.
#[derive(Default)]
pub struct ConnectionState {
    pub routes: Mutex<Routes>,
    /// The newest version of the protocol that the worker speaks.
    pub version: SetOnce<u32>,
    /// This is set once the worker has been asked for it.
    pub agent_revision: SetOnce<u32>,
    pub hello: SetOnce<Hello>,
    pub ending: SetOnce<Ending>,
    /// This is set once the process is gone.
    pub exited: SetOnce<()>,
    /// Each copy is a visitor of its previews.
    pub seats: Arc<()>,
    pub flow: Arc<Flow>,
}

impl ConnectionState {
    /// Gives the worker its ending, unless it has one. Everybody who waits on the worker hears it.
    pub fn end(&self, ending: Ending) {
        let _ = self.ending.set(ending);
        let mut routes = lock(&self.routes);
        routes.calls.clear();
        routes.commands.clear();
    }

    /// Returns the number for a call whose reply goes to `caller`, unless the worker has ended.
    pub fn expect_reply(&self, caller: oneshot::Sender<Result<Reply, Refusal>>) -> Option<u64> {
        // The lock comes first, so that an ending either shows here or clears this call.
        let mut routes = lock(&self.routes);
        if self.ending.initialized() {
            return None;
        }
        let number = routes.next_call;
        routes.next_call += 1;
        routes.calls.insert(number, caller);
        Some(number)
    }

    fn hear(&self, body: &[u8]) -> Result<()> {
        match FromWorker::decode(body) {
            Ok(message) => self.route(message),
            Err(_) if self.version.get().is_some_and(|version| *version > VERSION) => {
                match FromWorker::refusal_in_place_of(body) {
                    Some(refusal) => self.route(refusal),
                    None => Ok(()),
                }
            }
            Err(error) => Err(Error::internal(error)),
        }
    }

    fn route(&self, message: FromWorker) -> Result<()> {
        let mut routes = lock(&self.routes);
        match message {
            FromWorker::Version(version) => _ = self.version.set(version),
            FromWorker::Hello(hello) => {
                routes.next_command = routes.next_command.max(hello.next_command);
                let _ = self.hello.set(hello);
            }
            FromWorker::Reply(number, reply) => {
                if let Ok(Reply::Loaded { next_command, .. }) = reply {
                    routes.next_command = next_command;
                }
                if let Some(caller) = routes.calls.remove(&number) {
                    let _ = caller.send(reply);
                }
            }
            FromWorker::Command(id, event) => match (event, routes.commands.get(&id)) {
                (_, None) | (Event::Started(_), _) => {}
                (Event::StdinTaken(cost), Some(route)) => {
                    if route.stdin_room.available_permits() + cost as usize > WINDOW as usize {
                        refuse!(Internal, "it took too much stdin");
                    }
                    route.stdin_room.add_permits(cost as usize);
                }
                (event @ Event::Output(..), Some(route)) => _ = route.events.send(event),
                (event @ Event::Ended(_), Some(_)) => {
                    if let Some(route) = routes.commands.remove(&id) {
                        let _ = route.events.send(event);
                    }
                }
            },
        }
        Ok(())
    }
}

/// Runs until the worker ends or is given an ending, and then sees it off.
pub async fn run(
    claim: Arc<Claim>,
    stream: UnixStream,
    exit: AsyncFd<OwnedFd>,
    outbox: mpsc::UnboundedReceiver<Outgoing>,
    shared: Arc<ConnectionState>,
) {
    let (reader, writer) = stream.into_split();
    // Our copy keeps the socket open until the worker is gone.
    let writer = Arc::new(writer);
    let exit = Arc::new(exit);
    let conversation = converse(reader, writer.clone(), exit.clone(), outbox, shared.clone());
    tokio::select! {
        biased;
        _ = shared.ending.wait() => {}
        outcome = shared.flow.clone().carry(conversation) => match outcome {
            Ok(()) => shared.end(claim.ending()),
            Err(error) => shared.end(Ending::failed(format!("its worker broke the protocol: {error}"))),
        },
    }
    let platform = claim.platform.clone();
    let id = claim.id.clone();
    // The last hold on a claim kills.
    if Arc::into_inner(claim).is_none() {
        platform.kill(&id);
    }
    // A kill is lost if the zygote is out of reach for long.
    while tokio::time::timeout(Duration::from_secs(2), exit.readable()).await.is_err() {
        platform.kill(&id);
    }
    let _ = shared.exited.set(());
}

/// Returns once the worker has gone, or with an error once it has broken the protocol.
async fn converse(
    reader: OwnedReadHalf,
    writer: Arc<OwnedWriteHalf>,
    exit: Arc<AsyncFd<OwnedFd>>,
    outbox: mpsc::UnboundedReceiver<Outgoing>,
    shared: Arc<ConnectionState>,
) -> Result<()> {
    tokio::select! {
        // What it said last comes before its death.
        biased;
        () = send((*writer).as_ref(), outbox, &shared.flow) => Ok(()),
        outcome = receive(reader, &shared) => outcome,
        _ = exit.readable() => Ok(()),
    }
}

async fn receive(mut reader: OwnedReadHalf, shared: &ConnectionState) -> Result<()> {
    // The buffer is small until output flows, as most workers sit idle.
    let mut buffer = vec![0; 1024];
    let mut decoder = Decoder::default();
    while let Ok(length @ 1..) = reader.read(&mut buffer).await {
        shared.flow.count(length);
        decoder.push(&buffer[..length]);
        if length == buffer.len() {
            buffer.resize(2 * CHUNK, 0);
        }
        while let Some(body) = decoder.pop_body()? {
            shared.hear(body)?;
        }
    }
    Ok(())
}

async fn send(stream: &UnixStream, mut outbox: mpsc::UnboundedReceiver<Outgoing>, flow: &Flow) {
    while let Some((frame, files)) = outbox.recv().await {
        flow.count(frame.len());
        // If the worker is gone, `receive` finds out why.
        let _ = write_frame(stream, &frame, files).await;
    }
}

async fn write_frame(stream: &UnixStream, mut frame: &[u8], mut files: Vec<File>) -> Result<()> {
    while !frame.is_empty() {
        let send = || fds::send(stream, frame, &files.iter().map(AsFd::as_fd).collect::<Vec<_>>());
        frame = &frame[stream.async_io(Interest::WRITABLE, send).await?..];
        files.clear();
    }
    Ok(())
}

#[test]
fn a_worker_of_a_later_version_is_served_and_its_unknown_messages_do_no_harm() {
    let unknown_message = [200, 1];
    let later = ConnectionState::default();
    later.hear(&[0, 2, 99]).unwrap();
    assert_eq!(later.version.get(), Some(&99));
    later.hear(&unknown_message).unwrap();

    let released = ConnectionState::default();
    released.hear(&[0, 2]).unwrap();
    assert!(released.hear(&unknown_message).is_err());
}
