//! Talking to the agent of a Firecracker guest. It hears what one of brood's does, in as few writes as can be.

use anyhow::{Result, bail, ensure};
use brood_wire::agent::{FromAgent, ToAgent};
use brood_wire::command::{End, Event, Input, Spec};
use brood_wire::frame::{self, Decoder};
use brood_wire::net::Interface;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, SystemTime};

const PATIENCE: Duration = Duration::from_mins(2);

pub struct Link {
    listener: UnixListener,
    stream: Option<UnixStream>,
    decoder: Decoder,
    /// It goes out with the next command.
    outbox: Vec<u8>,
    commands: u64,
}

pub fn wait_for(readable: impl AsFd) -> Result<()> {
    let ready = poll(&mut [PollFd::new(&readable, PollFlags::IN)], Some(&Timespec::try_from(PATIENCE)?))?;
    ensure!(ready > 0, "nothing came from it");
    Ok(())
}

impl Link {
    /// A clone is of no use before it has its own name, seed, address and clock.
    pub fn new(listener: UnixListener, interface: Interface) -> Result<Self> {
        let mut seed = [0; 32];
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
        let hostname = seed[..10].iter().map(|byte| format!("{byte:02x}")).collect();
        let outbox = frame::encode(&ToAgent::Identify { hostname, seed, interface });
        let mut link = Self { listener, stream: None, decoder: Decoder::default(), outbox, commands: 0 };
        link.set_clock().map(|()| link)
    }

    pub fn set_clock(&mut self) -> Result<()> {
        let unix_nanos = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos().try_into()?;
        frame::encode_into(&mut self.outbox, &ToAgent::SetClock { unix_nanos });
        Ok(())
    }

    pub fn run(&mut self, argv: &[&str]) -> Result<String> {
        let spec =
            Spec { argv: argv.iter().map(|&it| it.into()).collect(), workdir: "/".into(), ..Spec::default() };
        self.commands += 1;
        frame::encode_into(&mut self.outbox, &ToAgent::Command(self.commands, Input::Start(spec.into())));
        let stream = match &mut self.stream {
            Some(stream) => stream,
            none => {
                wait_for(&self.listener)?;
                let (stream, _) = self.listener.accept()?;
                stream.set_read_timeout(Some(PATIENCE))?;
                none.insert(stream)
            }
        };
        stream.write_all(&std::mem::take(&mut self.outbox))?;
        let mut output = Vec::new();
        let mut chunk = [0; 4096];
        loop {
            match self.decoder.pop()? {
                Some(FromAgent::Command(_, Event::Output(_, bytes))) => output.extend(bytes),
                Some(FromAgent::Command(_, Event::Ended(End::Exited(0)))) => {
                    return Ok(String::from_utf8(output)?);
                }
                Some(FromAgent::Command(_, Event::Ended(end))) => {
                    bail!("a command failed: {end:?}: {}", String::from_utf8_lossy(&output))
                }
                Some(_) => {}
                None => {
                    let length = stream.read(&mut chunk)?;
                    ensure!(length > 0, "the agent hung up");
                    self.decoder.push(&chunk[..length]);
                }
            }
        }
    }
}
