//! Joins the threads that read and write a transfer's files with a request's or an answer's body.

use crate::error::Result;
use crate::refuse;
use crate::support::blocking;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use std::io::{self, BufRead, BufWriter, Write};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

/// Each transfer takes a thread, so their number is bounded.
const MAX_TRANSFERS: usize = 8;
const BUFFER: usize = 256 << 10;
/// How long a body that we receive may stay silent.
const PATIENCE: Duration = Duration::from_mins(10);

/// The places for the transfers that may be under way at once.
pub struct TransferRoom(Arc<Semaphore>);

pub struct TransferPlace {
    _permit: OwnedSemaphorePermit,
}

impl Default for TransferRoom {
    fn default() -> Self {
        Self(Semaphore::new(MAX_TRANSFERS).into())
    }
}

impl TransferRoom {
    pub fn take_place(&self) -> Result<TransferPlace> {
        let Ok(_permit) = self.0.clone().try_acquire_owned() else {
            refuse!(AtCapacity, "{MAX_TRANSFERS} exports, imports and backups are under way");
        };
        Ok(TransferPlace { _permit })
    }
}

impl TransferPlace {
    /// Runs `write` on a thread, and returns what it writes as a body.
    pub fn send<F>(self, write: F) -> impl Stream<Item = Result<Bytes>> + use<F>
    where
        F: FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    {
        let (near, far) = tokio::io::duplex(BUFFER);
        let mut out = BufWriter::with_capacity(BUFFER, SyncIoBridge::new(far));
        let writing = tokio::spawn(blocking(move || {
            let _place = self;
            write(&mut out)
        }));
        // A failure breaks the answer off, so that no client takes a part for the whole.
        let failure = stream::once(writing).filter_map(async |joined| match joined {
            Ok(Ok(())) => None,
            Ok(Err(error)) => Some(Err(error)),
            Err(panic) => Some(Err(panic.into())),
        });
        ReaderStream::with_capacity(near, BUFFER).err_into().chain(failure)
    }

    /// Runs `read` on a thread, with the body as its source.
    pub async fn receive<T: Send + 'static>(
        self,
        body: impl Stream<Item = Result<Bytes>> + Unpin + Send + 'static,
        read: impl FnOnce(&mut dyn BufRead) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let chunks = stream::unfold(body, async |mut body| {
            let chunk = match tokio::time::timeout(PATIENCE, body.next()).await {
                Ok(chunk) => chunk?,
                Err(late) => Err(late.into()),
            };
            Some((chunk.map_err(io::Error::other), body))
        });
        let mut source = SyncIoBridge::new(StreamReader::new(Box::pin(chunks)));
        blocking(move || {
            let _place = self;
            read(&mut source)
        })
        .await
    }
}
