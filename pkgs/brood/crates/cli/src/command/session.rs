//! Passing a command's output and exit status through, across however many daemons it takes.

use super::helpers::{self, Controls};
use crate::client::{Body, Client, MAX_HANG_UPS, Unreachable, hung_up, sandbox_route};
use crate::{show, terminal};
use anyhow::{Context, Result};
use brood_api::{self as api, Exit, Started};
use brood_api::{limits::GATEWAY_PATIENCE, stream};
use bytes::{Buf, BytesMut};
use http_body_util::BodyExt;
use hyper::{Method, body::Incoming};
use std::io;
use std::time::{Duration, Instant};
use tokio::sync::watch;

const HUNG_UP: &str = "the daemon hung up during the command";

#[derive(Clone, Copy, PartialEq)]
pub enum SessionKind {
    /// `announce` prints the sandbox's id.
    Run {
        announce: bool,
    },
    Exec,
    Attach,
}

pub struct Session<'a> {
    client: &'a Client,
    kind: SessionKind,
    controls: Controls,
    /// Once it has started: its route, and where its stdin is to go on from.
    started: Option<(String, watch::Sender<u64>)>,
    received: u64,
    /// In a row, with no daemon taking the command over.
    hang_ups: u32,
}

impl<'a> Session<'a> {
    pub fn new(client: &'a Client, kind: SessionKind, controls: Controls) -> Self {
        Self { client, kind, controls, started: None, received: 0, hang_ups: 0 }
    }

    /// Begins with the given request, and returns the exit status.
    pub async fn run(mut self, method: Method, path: &str, body: impl Fn() -> Result<Body>) -> Result<u8> {
        loop {
            let answer = match &self.started {
                None => self.client.send(method.clone(), path, stream::MEDIA_TYPE, body()?).await,
                Some((route, _)) => self.resume(route).await.context(HUNG_UP),
            };
            match answer {
                Ok(body) => {
                    if let Some(status) = self.follow(body).await? {
                        return Ok(status);
                    }
                }
                Err(error) if hung_up(&error) => {}
                Err(error) => return Err(error),
            }
            // An exec that was never answered may have started, and must not run twice.
            self.hang_ups += 1;
            let can_go_on =
                self.hang_ups <= MAX_HANG_UPS && (self.kind != SessionKind::Exec || self.started.is_some());
            anyhow::ensure!(can_go_on, "{HUNG_UP}; see `journalctl -u brood`");
        }
    }

    /// A gateway that restarts has no socket meanwhile, unlike a daemon.
    async fn resume(&self, route: &str) -> Result<Incoming> {
        let path = format!("{route}/output?offset={}", self.received);
        let began = Instant::now();
        loop {
            match self.client.send(Method::GET, &path, stream::MEDIA_TYPE, Body::empty()).await {
                Err(error) if error.is::<Unreachable>() && began.elapsed() < GATEWAY_PATIENCE => {
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
                answer => return answer,
            }
        }
    }

    /// `None` if the stream breaks off before the command's end.
    async fn follow(&mut self, mut body: Incoming) -> Result<Option<u8>> {
        let mut buffer = BytesMut::new();
        while let Some(Ok(frame)) = body.frame().await {
            buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
            while let Some((kind, payload)) = stream::decode(&buffer) {
                match kind {
                    stream::STARTED => self.start(serde_json::from_slice(payload)?)?,
                    stream::STDOUT => show::pass_on(io::stdout(), payload)?,
                    stream::STDERR => show::pass_on(io::stderr(), payload)?,
                    stream::EXIT => {
                        let Exit { code, message, .. } = serde_json::from_slice(payload)?;
                        terminal::restore();
                        message.as_deref().map(show::notice);
                        return Ok(Some(code));
                    }
                    stream::ERROR => return Err(serde_json::from_slice::<api::Error>(payload)?.into()),
                    _ => {}
                }
                if matches!(kind, stream::STDOUT | stream::STDERR) {
                    self.received += payload.len() as u64;
                }
                buffer.advance(stream::HEADER + payload.len());
            }
        }
        Ok(None)
    }

    fn start(&mut self, Started { sandbox, command, stdin_offset, output_offset }: Started) -> Result<()> {
        self.hang_ups = 0;
        if output_offset > self.received {
            note_gap(output_offset - self.received);
            self.received = output_offset;
        }
        if let Some((_, offsets)) = &self.started {
            offsets.send_replace(stdin_offset);
            return Ok(());
        }
        if let SessionKind::Run { announce } = self.kind {
            show::warning(&sandbox);
            if announce {
                show::notice(&format!("sandbox {}", sandbox.id));
            }
        }
        let route = format!("{}/commands/{command}", sandbox_route(&sandbox.id));
        let offsets = watch::Sender::new(stdin_offset);
        helpers::start(self.client.clone(), route.clone(), self.controls, offsets.subscribe())?;
        self.started = Some((route, offsets));
        Ok(())
    }
}

/// Tells the user that the worker no longer has some of a command's output.
pub fn note_gap(bytes: u64) {
    show::notice(&format!("{bytes} bytes of older output are gone"));
}
