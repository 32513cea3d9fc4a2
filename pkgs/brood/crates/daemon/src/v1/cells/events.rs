//! Reads the interpreter's answer, which has one event on each line. A guest wrote it, so nothing in it is trusted.

use crate::http::Room;
use crate::http::interpreter::broke_off;
use axum::body::{Body, BodyDataStream};
use brood_api::{CellError, CellResult, MAX_RESULT_BYTES};
use brood_core::{Result, refuse};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use serde::Deserialize;

pub enum Event {
    Stdout(String),
    Stderr(String),
    /// With the length of its JSON.
    Result(Box<CellResult>, usize),
    Error(CellError),
    End,
}

pub struct Events {
    body: BodyDataStream,
    /// What has arrived after the line.
    unread: Bytes,
    line: BytesMut,
    room: Room,
    /// The bytes that the reader keeps of earlier events. They take room too.
    pub kept: usize,
}

impl Events {
    pub fn new(body: Body, room: Room) -> Self {
        Self { body: body.into_data_stream(), unread: Bytes::new(), line: BytesMut::new(), room, kept: 0 }
    }

    pub async fn next(&mut self) -> Result<Event> {
        loop {
            let line = self.next_line().await?;
            let event = parse(&line).map_err(|_| broke_off("it sent an event that cannot be read"))?;
            if let Some(event) = event {
                return Ok(event);
            }
            // A guest can send events to be skipped without end, and must not hold the thread with them.
            tokio::task::consume_budget().await;
        }
    }

    async fn next_line(&mut self) -> Result<BytesMut> {
        loop {
            let newline = self.unread.iter().position(|byte| *byte == b'\n');
            let piece = self.unread.split_to(newline.map_or(self.unread.len(), |at| at + 1));
            let length = self.line.len() + piece.len();
            if length > MAX_RESULT_BYTES {
                refuse!(TooLarge, "a result of the cell is over the limit of {MAX_RESULT_BYTES} bytes");
            }
            self.room.resize(self.kept + length)?;
            self.line.extend_from_slice(&piece);
            if newline.is_some() {
                return Ok(std::mem::take(&mut self.line));
            }
            let chunk = self.body.next().await.ok_or_else(|| broke_off("its answer ended early"))?;
            self.unread = chunk.map_err(broke_off)?;
        }
    }
}

/// Reads the type first and then the rest, since serde would otherwise build a tree of the whole line.
fn parse(line: &[u8]) -> serde_json::Result<Option<Event>> {
    #[derive(Deserialize)]
    struct Head {
        r#type: String,
    }
    #[derive(Deserialize)]
    struct Output {
        text: String,
    }
    let Head { r#type } = serde_json::from_slice(line)?;
    let event = match r#type.as_str() {
        "stdout" => Event::Stdout(serde_json::from_slice::<Output>(line)?.text),
        "stderr" => Event::Stderr(serde_json::from_slice::<Output>(line)?.text),
        "result" => Event::Result(serde_json::from_slice(line)?, line.len()),
        "error" => Event::Error(serde_json::from_slice(line)?),
        "end_of_execution" => Event::End,
        _ => return Ok(None),
    };
    Ok(Some(event))
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_api::ErrorCode;
    use std::convert::Infallible;

    fn events_of(chunks: impl Iterator<Item = Bytes> + Send + 'static) -> Events {
        let chunks = futures_util::stream::iter(chunks).map(Ok::<_, Infallible>);
        Events::new(Body::from_stream(chunks), Room::new(None))
    }

    #[tokio::test]
    async fn events_are_read_wherever_their_chunks_end() {
        let text = "{\"type\": \"new\"}\n{\"type\": \"stdout\", \"text\": \"é\"}\n{\"type\": \"end_of_execution\"}\n";
        for size in 1..=text.len() {
            let mut events = events_of(text.as_bytes().chunks(size).map(Bytes::from));
            assert!(matches!(events.next().await, Ok(Event::Stdout(text)) if text == "é"));
            assert!(matches!(events.next().await, Ok(Event::End)));
        }
    }

    #[tokio::test]
    async fn a_line_without_end_is_refused() {
        let mut events = events_of(std::iter::repeat(Bytes::from(vec![b'x'; 1 << 20])));
        assert!(events.next().await.is_err_and(|error| error.code == ErrorCode::TooLarge));
    }
}
