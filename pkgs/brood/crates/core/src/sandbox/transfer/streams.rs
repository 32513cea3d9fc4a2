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

/// Each has a thread.
const MAX_TRANSFERS: usize = 8;
const BUFFER: usize = 256 << 10;
/// Of a silence in what arrives.
const PATIENCE: Duration = Duration::from_mins(10);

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
        let failure =
            stream::once(writing).filter_map(async |it| it.map_err(Into::into).flatten().err().map(Err));
        ReaderStream::with_capacity(near, BUFFER).err_into().chain(failure)
    }

    pub async fn receive<T: Send + 'static>(
        self,
        body: impl Stream<Item = Result<Bytes>> + Unpin + Send + 'static,
        read: impl FnOnce(&mut dyn BufRead) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let chunks = stream::unfold(body, async |mut body| {
            let chunk = tokio::time::timeout(PATIENCE, body.next())
                .await
                .unwrap_or_else(|late| Some(Err(late.into())))?;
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
