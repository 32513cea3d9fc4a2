//! Standard input on its way to a command. What was sent last is kept, because a daemon that stops
//! takes with it what it had not yet passed on.

use crate::client::{Body, Client, produced};
use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use hyper::Method;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, BufReader};
use tokio::sync::{mpsc, watch};

/// Several times what all the buffers between here and the worker hold.
const HISTORY: u64 = 8 << 20;

#[derive(Default)]
struct History {
    chunks: VecDeque<Bytes>,
    start: u64,
    end: u64,
}

impl History {
    fn push(&mut self, chunk: Bytes) {
        self.end += chunk.len() as u64;
        self.chunks.push_back(chunk);
        while let Some(oldest) = self.chunks.pop_front_if(|_| self.end - self.start > HISTORY) {
            self.start += oldest.len() as u64;
        }
    }

    fn since(&self, offset: u64) -> Option<Bytes> {
        let skip = usize::try_from(offset.checked_sub(self.start)?).ok()?;
        Some(self.chunks.iter().flatten().skip(skip).copied().collect())
    }
}

/// Starts again at each new offset. Only our own failures count: the command may well end before it
/// has read everything, and what else can go wrong shows on the output stream.
pub async fn send(client: &Client, route: &str, mut offsets: watch::Receiver<u64>) -> Result<Infallible> {
    let read = |out: &mut dyn io::Write| io::copy(&mut BufReader::with_capacity(64 << 10, io::stdin()), out);
    let (mut input, mut history) = (produced(move |out| read(out).map(drop)), History::default());
    loop {
        let offset = *offsets.borrow_and_update();
        let (chunks, body) = body();
        let (client, path) = (client.clone(), format!("{route}/stdin?offset={offset}"));
        tokio::spawn(async move { client.send(Method::POST, &path, "*/*", body).await.map(drop) });
        tokio::select! {
            Err(error) = feed(&mut input, &mut history, offset, chunks) => return Err(error),
            Ok(()) = offsets.changed() => {}
            else => std::future::pending().await,
        }
    }
}

/// It ends at a `None`. Dropping the sender breaks it off instead, which leaves the command's stdin open.
fn body() -> (mpsc::Sender<Option<Bytes>>, Body) {
    let (sender, mut chunks) = mpsc::channel(1);
    let broken = || Some(Err(io::ErrorKind::ConnectionAborted.into()));
    let body = stream::poll_fn(move |context| {
        chunks.poll_recv(context).map(|next| next.map_or_else(broken, |chunk: Option<Bytes>| chunk.map(Ok)))
    });
    (sender, Body::streamed(body))
}

async fn feed(
    input: &mut (impl Stream<Item = io::Result<Bytes>> + Unpin),
    history: &mut History,
    offset: u64,
    chunks: mpsc::Sender<Option<Bytes>>,
) -> Result<()> {
    let mut next =
        Some(history.since(offset).context("cannot resume standard input: too much of it was lost")?);
    while chunks.send(next.clone()).await.is_ok() && next.is_some() {
        next = input.next().await.transpose().context("cannot read standard input")?;
        next.iter().for_each(|chunk| history.push(chunk.clone()));
    }
    Ok(())
}

#[test]
fn the_history_is_bounded_and_gives_what_came_after_an_offset() {
    let mut history = History::default();
    history.push(vec![0; 8 << 20].into());
    assert_eq!(history.since(0).unwrap().len(), 8 << 20);
    ["ab", "cd"].into_iter().for_each(|chunk| history.push(chunk.into()));
    assert_eq!((history.since(0), history.since((8 << 20) + 1)), (None, Some("bcd".into())));
}
