//! A fake worker's thread: its sockets, its timeout and its end record.

use super::machine::{Machine, Verdict};
use super::session::{Finished, Session};
use brood_wire::end::END_RECORD_HEADER;
use brood_wire::frame::{self, Decoder};
use brood_wire::worker::{Call, FromWorker, Refusal, ToWorker, greeting};
use brood_wire::zygote::Spawn;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{PipeReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};

/// The connection to one daemon.
struct Control {
    socket: UnixStream,
    decoder: Decoder,
    files: VecDeque<OwnedFd>,
}

struct Worker<'a> {
    machine: &'a Machine,
    id: &'a str,
    session: Session,
    control: Option<Control>,
}

/// Returns when the worker has ended or has been killed, with all its files closed.
pub fn run(
    machine: &Machine,
    spawn: &Spawn,
    listener: UnixListener,
    mut end_record: File,
    killed: PipeReader,
) {
    let session = Session::new(spawn.shape, machine.state().guests_touch_mib);
    let mut worker = Worker { machine, id: &spawn.id, session, control: None };
    loop {
        let [is_calling, has_message] = worker.wait(&listener, &killed);
        if !machine.may_run(&spawn.id) {
            return;
        }
        if has_message {
            worker.hear_daemon();
        } else if is_calling {
            worker.accept_daemon(&listener);
        }
        if !machine.may_run(&spawn.id) {
            return;
        }
        worker.session.enforce_timeout();
        if let Some(Finished { cause, reason }) = worker.session.finished.take() {
            write!(end_record, "{END_RECORD_HEADER}{cause} {reason}\n{}", worker.session.console()).unwrap();
            return;
        }
    }
}

impl Worker<'_> {
    /// Says whether a daemon is connecting, and whether the present one has sent something.
    fn wait(&self, listener: &UnixListener, killed: &PipeReader) -> [bool; 2] {
        let mut fds = vec![PollFd::new(killed, PollFlags::IN), PollFd::new(listener, PollFlags::IN)];
        fds.extend(self.control.iter().map(|control| PollFd::new(&control.socket, PollFlags::IN)));
        let timeout = self.session.time_left().map(|time| Timespec::try_from(time).unwrap());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref())).unwrap();
        [1, 2].map(|index| fds.get(index).is_some_and(|fd| !fd.revents().is_empty()))
    }

    fn accept_daemon(&mut self, listener: &UnixListener) {
        self.drop_daemon();
        let (mut socket, _) = listener.accept().unwrap();
        // A daemon that has gone already is noticed at the next read.
        let _ = socket.write_all(&frame::encode(&greeting()));
        let _ = socket.write_all(&frame::encode(&FromWorker::Hello(self.session.hello.clone())));
        self.control = Some(Control { socket, decoder: Decoder::default(), files: VecDeque::new() });
    }

    fn drop_daemon(&mut self) {
        self.control = None;
        self.session.detach_commands();
    }

    fn hear_daemon(&mut self) {
        let mut control = self.control.take().unwrap();
        let mut buffer = [0; 4096];
        let Ok(length @ 1..) = brood_wire::fds::receive(&control.socket, &mut buffer, &mut control.files)
        else {
            return self.drop_daemon();
        };
        control.decoder.push(&buffer[..length]);
        while let Some(message) = control.decoder.pop().unwrap() {
            match message {
                ToWorker::Command(id, input) => self.session.relay(id, input),
                ToWorker::Call(number, call) => {
                    let Some(reply) = self.serve(number, call, &mut control.files) else {
                        return self.drop_daemon();
                    };
                    self.session.outbox.push(reply);
                }
            }
            self.session.run_commands();
            if self.session.finished.is_some() {
                break;
            }
            for message in self.session.outbox.drain(..) {
                let _ = control.socket.write_all(&frame::encode(&message));
            }
        }
        self.control = Some(control);
    }

    /// Returns `None` if the call is lost.
    fn serve(&mut self, number: u64, call: Call, files: &mut VecDeque<OwnedFd>) -> Option<FromWorker> {
        let name = name_of(&call);
        let files = files.drain(..files_of(&call)).map(File::from).collect();
        let outcome = match self.machine.judge(self.id, &name) {
            Verdict::CarryOut => self.session.answer(call, files),
            Verdict::Refuse => Err(Refusal::Other(format!("the test refuses {name}"))),
            Verdict::Lose => return None,
        };
        self.machine.state().calls.entry(self.id.into()).or_default().push(name);
        Some(FromWorker::Reply(number, outcome))
    }
}

/// To a test, a save or a load is the same call with diffs and without.
fn name_of(call: &Call) -> String {
    match call {
        Call::SaveChanges { .. } => "Save".into(),
        Call::LoadWithDiffs { .. } => "Load".into(),
        _ => format!("{call:?}").chars().take_while(char::is_ascii_alphabetic).collect(),
    }
}

/// Says how many descriptors come with a call.
fn files_of(call: &Call) -> usize {
    match call {
        Call::Plug(_) | Call::Serve(..) | Call::RecordWorkingSet | Call::UseWorkingSet => 1,
        Call::Snapshot => 2,
        Call::Save { .. } => 3,
        Call::SaveChanges { .. } => 5,
        Call::SaveDisk { .. } => 1,
        Call::Boot { .. } | Call::Restore { .. } => 4,
        Call::Load { volumes, .. } => 4 + volumes.len(),
        Call::LoadWithDiffs { volumes, diffs, .. } => 5 + diffs + volumes.len(),
        Call::Mount(volumes) => volumes.len(),
        _ => 0,
    }
}
