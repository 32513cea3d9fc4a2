//! Talking to the agent of a Firecracker guest. It hears what one of brood's does, in as few writes as can be.

use anyhow::{Context, Result, bail, ensure};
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
    /// It goes out with the next command or ping.
    outbox: Vec<u8>,
    commands: u64,
}

pub fn wait_for(readable: impl AsFd) -> Result<()> {
    let ready = poll(&mut [PollFd::new(&readable, PollFlags::IN)], Some(&Timespec::try_from(PATIENCE)?))?;
    ensure!(ready > 0, "nothing came from it");
    Ok(())
}

impl Link {
    /// A clone is of no use before it has its own name, seed and address.
    pub fn new(listener: UnixListener, interface: Interface) -> Result<Self> {
        let mut seed = [0; 32];
        rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty())?;
        let hostname = seed[..10].iter().map(|byte| format!("{byte:02x}")).collect();
        let outbox = frame::encode(&ToAgent::Identify { hostname, seed, interface });
        Ok(Self { listener, stream: None, decoder: Decoder::default(), outbox, commands: 0 })
    }

    pub fn set_clock(&mut self) -> Result<()> {
        let unix_nanos = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos().try_into()?;
        frame::encode_into(&mut self.outbox, &ToAgent::SetClock { unix_nanos });
        Ok(())
    }

    pub fn fork_ahead(&mut self) -> Result<()> {
        self.send(&ToAgent::ForkAhead)?;
        self.confirm()
    }

    /// Waits until all earlier messages have taken effect.
    pub fn confirm(&mut self) -> Result<()> {
        self.send(&ToAgent::Ping)?;
        while !matches!(self.receive()?, FromAgent::Pong) {}
        Ok(())
    }

    pub fn run(&mut self, argv: &[&str]) -> Result<String> {
        let argv = argv.iter().map(|&word| word.into()).collect();
        let spec = Spec { argv, workdir: "/".into(), ..Spec::default() };
        self.commands += 1;
        self.send(&ToAgent::Command(self.commands, Input::Start(spec.into())))?;
        let mut output = Vec::new();
        loop {
            let FromAgent::Command(_, event) = self.receive()? else { continue };
            match event {
                Event::Output(_, bytes) => output.extend(bytes),
                Event::Ended(End::Exited(0)) => return Ok(String::from_utf8(output)?),
                Event::Ended(end) => bail!("a command failed: {end:?}: {}", String::from_utf8_lossy(&output)),
                _ => {}
            }
        }
    }

    /// Sends the outbox and the message in one write. The first time, it waits for the agent to dial.
    fn send(&mut self, message: &ToAgent) -> Result<()> {
        frame::encode_into(&mut self.outbox, message);
        if self.stream.is_none() {
            wait_for(&self.listener)?;
            let (stream, _) = self.listener.accept()?;
            stream.set_read_timeout(Some(PATIENCE))?;
            self.stream = Some(stream);
        }
        self.stream()?.write_all(&self.outbox)?;
        self.outbox.clear();
        Ok(())
    }

    fn receive(&mut self) -> Result<FromAgent> {
        let mut chunk = [0; 4096];
        loop {
            if let Some(message) = self.decoder.pop()? {
                return Ok(message);
            }
            let length = self.stream()?.read(&mut chunk)?;
            ensure!(length > 0, "the agent hung up");
            self.decoder.push(&chunk[..length]);
        }
    }

    fn stream(&self) -> Result<&UnixStream> {
        self.stream.as_ref().context("the agent has not dialled")
    }
}
