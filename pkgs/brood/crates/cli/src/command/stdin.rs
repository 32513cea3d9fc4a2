//! Standard input on its way to a command. What was sent last is kept, because a daemon that stops
//! takes with it what it had not yet passed on.

use super::detach::UntilDetach;
use crate::client::{Body, Client, read_from};
use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use hyper::Method;
use std::collections::VecDeque;
use std::io::{self, Read};
use std::time::Duration;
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

/// How long what was typed before a detach may take to arrive.
const PARTING: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Feeding {
    /// We are the command's only writer, from its first byte.
    Own,
    /// Others may have written before us, and may write beside us.
    Shared,
    /// The same, from a raw terminal. The detach keys or a hang-up end our input, and not the command's.
    Detachable,
}

/// Returns when the user detaches, and starts again at each new offset. Only our own failures count: the
/// command may well end before it has read everything, and what else can go wrong shows on the output stream.
pub async fn send(
    client: &Client,
    route: &str,
    feeding: Feeding,
    mut offsets: watch::Receiver<u64>,
) -> Result<()> {
    let detachable = feeding == Feeding::Detachable;
    let stdin: Box<dyn Read + Send> =
        if detachable { Box::new(UntilDetach::new(io::stdin())) } else { Box::new(io::stdin()) };
    let start = if feeding == Feeding::Own { 0 } else { *offsets.borrow() };
    let mut input = read_from(stdin);
    let mut history = History { start, end: start, ..History::default() };
    // With an offset, the daemon would take another writer's bytes for ours, and drop as many.
    let mut append = feeding != Feeding::Own;
    loop {
        let offset = *offsets.borrow_and_update();
        let (chunks, body) = body();
        let position = if std::mem::take(&mut append) { String::new() } else { format!("&offset={offset}") };
        let client = client.clone();
        let path = format!("{route}/stdin?close={}{position}", !detachable);
        let request = tokio::spawn(async move { client.tell(Method::POST, &path, body).await });
        let pass_on = async {
            feed(&mut input, &mut history, offset, chunks).await?;
            if !detachable {
                return std::future::pending().await;
            }
            // The request may have failed. The detach keys must work still, and what comes before them is kept.
            while let Some(chunk) = input.next().await {
                history.push(chunk.context("cannot read standard input")?);
            }
            let _ = tokio::time::timeout(PARTING, request).await;
            Ok(())
        };
        tokio::select! {
            outcome = pass_on => return outcome,
            Ok(()) = offsets.changed() => {}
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
