//! The services' output, line by line.

use super::instance::{Instance, State};
use crate::client::{Body, Client, MAX_HANG_UPS, hung_up, sandbox_route};
use crate::show;
use anyhow::{Result, ensure};
use brood_api::Started;
use brood_api::stream;
use bytes::{Buf, BytesMut};
use http_body_util::BodyExt;
use hyper::Method;
use std::collections::VecDeque;
use std::io;

/// A longer line is broken, so that what waits for its end is bounded.
const MAX_LINE: usize = 64 << 10;

pub fn prefix<'a>(service: &str, all: impl Iterator<Item = &'a String>) -> String {
    let width = all.map(String::len).max().unwrap_or(0);
    format!("{service:width$} | ")
}

pub async fn print(
    client: &Client,
    instance: &Instance,
    prefix: &str,
    follow: bool,
    tail: Option<usize>,
) -> Result<()> {
    let emit = |line: &[u8]| {
        let line = show::Filter::new(&io::stdout()).finish(&[line, b"\n"].concat());
        show::pass_on(io::stdout(), &[prefix.as_bytes(), &line].concat())
    };
    read(client, instance, follow, tail, emit).await?;
    match instance.state(client).await? {
        State::Running(_) => {}
        State::Exited(..) if !follow => {}
        state => show::notice(&format!("{} {state}", instance.service)),
    }
    Ok(())
}

/// Gives `emit` each line of both streams, in their order. `tail` limits those that were written before now.
pub async fn read(
    client: &Client,
    instance: &Instance,
    follow: bool,
    tail: Option<usize>,
    mut emit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (State::Running(command) | State::Exited(command, _)) = instance.state(client).await? else {
        return Ok(());
    };
    let route = format!("{}/commands/{}/output", sandbox_route(&instance.sandbox.id), command.command);
    let mut output = Output { client, route, body: None, buffer: BytesMut::new(), offset: 0, hang_ups: 0 };
    let mut lines = Lines::default();
    let mut goes_on = true;
    while goes_on && output.offset < command.output_bytes {
        goes_on = output.next(&mut lines).await?;
        lines.keep_last(tail);
    }
    if !follow {
        lines.finish();
        lines.keep_last(tail);
    }
    while follow && goes_on {
        lines.whole.drain(..).try_for_each(|line| emit(&line))?;
        goes_on = output.next(&mut lines).await?;
    }
    lines.finish();
    lines.whole.iter().try_for_each(|line| emit(line))
}

/// A command's output, across however many daemons it takes.
struct Output<'a> {
    client: &'a Client,
    route: String,
    body: Option<hyper::body::Incoming>,
    buffer: BytesMut,
    offset: u64,
    hang_ups: u32,
}

impl Output<'_> {
    /// Takes one frame, and says whether more can follow.
    async fn next(&mut self, lines: &mut Lines) -> Result<bool> {
        loop {
            let Some((kind, payload)) = stream::decode(&self.buffer) else {
                self.receive().await?;
                continue;
            };
            match kind {
                stream::STARTED => {
                    self.offset = serde_json::from_slice::<Started>(payload)?.output_offset;
                    self.hang_ups = 0;
                }
                stream::STDOUT | stream::STDERR => {
                    self.offset += payload.len() as u64;
                    lines.push(usize::from(kind == stream::STDERR), payload);
                }
                _ => {}
            }
            self.buffer.advance(stream::HEADER + payload.len());
            return Ok(!matches!(kind, stream::EXIT | stream::ERROR));
        }
    }

    async fn receive(&mut self) -> Result<()> {
        if let Some(body) = &mut self.body
            && let Some(Ok(frame)) = body.frame().await
        {
            self.buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
            return Ok(());
        }
        ensure!(self.hang_ups <= MAX_HANG_UPS, self.client.hang_up());
        self.hang_ups += 1;
        self.buffer.clear();
        let path = format!("{}?offset={}", self.route, self.offset);
        self.body = match self.client.send(Method::GET, &path, stream::MEDIA_TYPE, Body::empty()).await {
            Err(error) if hung_up(&error) => None,
            answer => Some(answer?),
        };
        Ok(())
    }
}

#[derive(Default)]
struct Lines {
    /// Without their newlines.
    whole: VecDeque<Vec<u8>>,
    /// Of each stream.
    begun: [Vec<u8>; 2],
}

impl Lines {
    fn push(&mut self, stream: usize, bytes: &[u8]) {
        let begun = &mut self.begun[stream];
        for &byte in bytes {
            // Not within a character, unless the bytes are no text.
            let is_full = begun.len() >= MAX_LINE + if byte & 0xc0 == 0x80 { 3 } else { 0 };
            if byte == b'\n' || is_full {
                self.whole.push_back(std::mem::take(begun));
            }
            if byte != b'\n' {
                begun.push(byte);
            }
        }
    }

    fn finish(&mut self) {
        self.whole.extend(std::mem::take(&mut self.begun).into_iter().filter(|line| !line.is_empty()));
    }

    fn keep_last(&mut self, count: Option<usize>) {
        self.whole.drain(..self.whole.len().saturating_sub(count.unwrap_or(usize::MAX)));
    }
}

#[test]
fn each_stream_keeps_its_own_lines_and_none_grows_without_end() {
    let mut lines = Lines::default();
    for (stream, bytes) in [(0, "gone\no"), (1, "error\nend"), (0, "ut\n\n")] {
        lines.push(stream, bytes.as_bytes());
    }
    lines.finish();
    lines.keep_last(Some(4));
    assert_eq!(lines.whole, ["error", "out", "", "end"].map(str::as_bytes));

    let mut lines = Lines::default();
    lines.push(0, "€".repeat(MAX_LINE).as_bytes());
    assert_eq!(lines.whole.len(), 2);
    assert!(lines.whole.iter().all(|line| str::from_utf8(line).is_ok()));
}
