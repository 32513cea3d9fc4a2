//! `run` and `exec`: passing a command's streams, signals and exit status through.

use crate::client::{Body, Client, MAX_HANG_UPS, hung_up};
use crate::{show, stdin};
use anyhow::{Context, Result};
use brood_proto::api::{self, Exit, Signal, Started};
use brood_proto::stream;
use bytes::{Buf, BytesMut};
use http_body_util::BodyExt;
use hyper::{Method, body::Incoming, header::HeaderValue};
use serde::Serialize;
use std::io;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

/// A command, across however many daemons it takes.
struct Session<'a> {
    client: &'a Client,
    is_run: bool,
    stdin: bool,
    announce: bool,
    /// Once it has started: its route, and where its stdin is to go on from.
    started: Option<(String, watch::Sender<u64>)>,
    received: u64,
    /// In a row, with no daemon taking the command over.
    hang_ups: u32,
}

/// Returns the exit status. A run has a `key`, and `announce` prints its sandbox's id.
pub async fn attach(
    client: &Client,
    path: &str,
    request: &impl Serialize,
    key: Option<HeaderValue>,
    stdin: bool,
    announce: bool,
) -> Result<u8> {
    let mut session =
        Session { client, is_run: key.is_some(), stdin, announce, started: None, received: 0, hang_ups: 0 };
    loop {
        let answer = match &session.started {
            None => {
                client
                    .send(Method::POST, path, stream::MEDIA_TYPE, Body::json(request)?.with_key(key.clone()))
                    .await
            }
            Some((route, _)) => {
                let path = format!("{route}/output?offset={}", session.received);
                client.send(Method::GET, &path, stream::MEDIA_TYPE, Body::empty()).await.context(HUNG_UP)
            }
        };
        match answer {
            Ok(body) => {
                if let Some(status) = session.follow(body).await? {
                    return Ok(status);
                }
            }
            Err(error) if hung_up(&error) => {}
            Err(error) => return Err(error),
        }
        // An exec that was never answered may have started, and must not run twice.
        session.hang_ups += 1;
        let can_go_on = session.hang_ups <= MAX_HANG_UPS && (session.is_run || session.started.is_some());
        anyhow::ensure!(can_go_on, "{HUNG_UP}; see `journalctl -u brood`");
    }
}

const HUNG_UP: &str = "the daemon hung up during the command";

impl Session<'_> {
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

    fn start(&mut self, Started { sandbox, command, stdin_offset }: Started) -> Result<()> {
        self.hang_ups = 0;
        if let Some((_, offsets)) = &self.started {
            offsets.send_replace(stdin_offset);
            return Ok(());
        }
        if self.is_run {
            show::warning(&sandbox);
        }
        if self.announce {
            show::notice(&format!("sandbox {}", sandbox.id));
        }
        let (route, offsets) =
            (format!("/v1/sandboxes/{}/commands/{command}", sandbox.id), watch::Sender::new(stdin_offset));
        start_helpers(self.client.clone(), route.clone(), self.stdin.then(|| offsets.subscribe()))?;
        self.started = Some((route, offsets));
        Ok(())
    }
}

/// Stdin and signals have a thread of their own, because ours blocks while our reader is slow.
fn start_helpers(client: Client, route: String, stdin: Option<watch::Receiver<u64>>) -> Result<()> {
    let runtime = crate::runtime()?;
    let helpers = async move {
        tokio::select! {
            status = forward_signals(&client, &route) => status,
            Some(Err(error)) = async { Some(stdin::send(&client, &route, stdin?).await) } => Err(error),
        }
    };
    std::thread::Builder::new().spawn(move || {
        let status = runtime.block_on(helpers).unwrap_or_else(|error| crate::complain(&error));
        std::process::exit(status.into())
    })?;
    Ok(())
}

/// The first signal goes to the command. At the second we leave, which kills it.
async fn forward_signals(client: &Client, route: &str) -> Result<u8> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut next = async || -> u8 {
        tokio::select! {
            _ = interrupt.recv() => 2,
            _ = terminate.recv() => 15,
        }
    };
    let body = Body::json(&Signal { signal: next().await.into() })?;
    let (client, route) = (client.clone(), route.to_owned());
    // The command may have ended meanwhile.
    tokio::spawn(async move {
        client.send(Method::POST, &format!("{route}/signal"), "*/*", body).await.map(drop)
    });
    Ok(128 + next().await)
}
