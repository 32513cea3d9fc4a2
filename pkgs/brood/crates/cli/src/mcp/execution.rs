//! Running a command to its end, across however many daemons it takes.

use super::excerpt::Excerpt;
use crate::client::{Body, Client, MAX_HANG_UPS, hung_up};
use anyhow::{Context, Result, ensure};
use brood_api::stream;
use brood_api::{self as api, Command, Exit, Started};
use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::{Method, body::Incoming};

pub struct Execution<'a> {
    client: &'a Client,
    /// The sandbox's route.
    route: &'a str,
    stdin: Option<Bytes>,
    /// Once it has started.
    number: Option<u64>,
    received: u64,
    /// In a row, with no daemon taking the command over.
    hang_ups: u32,
    outputs: [Excerpt; 2],
}

impl<'a> Execution<'a> {
    pub fn new(client: &'a Client, route: &'a str, stdin: Option<Bytes>, limit: usize) -> Self {
        let outputs = [limit; 2].map(Excerpt::new);
        Self { client, route, stdin, number: None, received: 0, hang_ups: 0, outputs }
    }

    /// How it ended, and its standard output and error.
    pub async fn run(mut self, command: &Command) -> Result<(Exit, [Excerpt; 2])> {
        loop {
            let (method, path, body) = match self.number {
                None => (Method::POST, "exec".into(), Body::json(command)?),
                Some(number) => {
                    (Method::GET, format!("commands/{number}/output?offset={}", self.received), Body::empty())
                }
            };
            match self.client.send(method, &format!("{}/{path}", self.route), stream::MEDIA_TYPE, body).await
            {
                Ok(body) => {
                    if let Some(exit) = self.follow(body).await? {
                        return Ok((exit, self.outputs));
                    }
                }
                Err(error) if hung_up(&error) => {}
                Err(error) => return Err(error),
            }
            // An exec that was never answered may have started, and must not run twice.
            self.hang_ups += 1;
            ensure!(
                self.number.is_some() && self.hang_ups <= MAX_HANG_UPS,
                "the daemon hung up; the command may have run, wholly or in part"
            );
        }
    }

    /// `None` if the stream breaks off before the command's end.
    async fn follow(&mut self, mut body: Incoming) -> Result<Option<Exit>> {
        let mut buffer = BytesMut::new();
        while let Some(Ok(frame)) = body.frame().await {
            buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
            while let Some((kind, payload)) = stream::decode(&buffer) {
                match kind {
                    stream::STARTED => {
                        let started: Started = serde_json::from_slice(payload)?;
                        self.number = Some(started.command);
                        self.hang_ups = 0;
                        feed(self.client, self.route, &started, self.stdin.as_ref())?;
                    }
                    stream::STDOUT | stream::STDERR => {
                        self.outputs[usize::from(kind == stream::STDERR)].push(payload);
                        self.received += payload.len() as u64;
                    }
                    stream::EXIT => return Ok(Some(serde_json::from_slice(payload)?)),
                    stream::ERROR => return Err(serde_json::from_slice::<api::Error>(payload)?.into()),
                    _ => {}
                }
                buffer.advance(stream::HEADER + payload.len());
            }
        }
        Ok(None)
    }
}

/// Sends what the command has yet to get of its input. Nothing waits for that, as it need not read any.
pub fn feed(client: &Client, route: &str, started: &Started, stdin: Option<&Bytes>) -> Result<()> {
    let Some(stdin) = stdin else { return Ok(()) };
    let Started { command, stdin_offset, .. } = started;
    let rest = stdin.get(usize::try_from(*stdin_offset)?..).context("another client wrote to the command")?;
    let body = Body::bytes(stdin.slice_ref(rest));
    let client = client.clone();
    let path = format!("{route}/commands/{command}/stdin?offset={stdin_offset}");
    tokio::spawn(async move { client.tell(Method::POST, &path, body).await });
    Ok(())
}
