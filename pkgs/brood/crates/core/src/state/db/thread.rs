//! The database's thread, and the writes to sandboxes' rows that it gathers.

use super::schema;
use crate::error::{Context, Result};
use rusqlite::{Connection, params};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use tokio::sync::oneshot::{self, error::TryRecvError};

/// A write that nobody waits for gives others this long to join it in one sync to disk. That also keeps
/// its work out of the way of the reply that caused it.
const GATHER: Duration = Duration::from_millis(20);

/// Writes that failed, as on a full disk, are tried again after this long.
const RETRY: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Db(mpsc::Sender<Message>);

enum Message {
    Run(Box<dyn FnOnce(&Connection) + Send>),
    /// They are stored together or not at all.
    Write(Vec<Write>),
}

pub(super) enum RowChange {
    /// With no console, the row keeps the one that it has.
    Put {
        record: String,
        console: Option<Vec<u8>>,
    },
    Delete,
}

struct Write {
    id: String,
    change: RowChange,
    /// Dropping it tells the receipt.
    _pending: oneshot::Sender<()>,
}

/// Tells when a write is over: it is on disk, or a later one for the same sandbox has taken its place.
pub struct Receipt(oneshot::Receiver<()>);

impl Receipt {
    pub async fn wait(&mut self) {
        let _ = (&mut self.0).await;
    }

    pub(super) fn is_over(&mut self) -> bool {
        self.0.try_recv() == Err(TryRecvError::Closed)
    }
}

impl Db {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join("state.db");
        let connection = schema::connect(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let (messages, queue) = mpsc::channel();
        std::thread::Builder::new().name("db".into()).spawn(move || serve(&connection, &queue))?;
        Ok(Self(messages))
    }

    /// Runs `work` after all that was handed in before it.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        let _ = self.0.send(Message::Run(Box::new(move |connection| _ = done.send(work(connection)))));
        outcome.await?.context("the state database failed")
    }

    /// Queues changes to the rows of these sandboxes. One that fails is tried again until another replaces it.
    pub(super) fn write_behind(&self, changes: Vec<(String, RowChange)>) -> Vec<Receipt> {
        let mut writes = Vec::new();
        let mut receipts = Vec::new();
        for (id, change) in changes {
            let (_pending, receipt) = oneshot::channel();
            writes.push(Write { id, change, _pending });
            receipts.push(Receipt(receipt));
        }
        let _ = self.0.send(Message::Write(writes));
        receipts
    }

    /// Waits until what was written behind is on disk, or has failed.
    pub async fn flush(&self) {
        let _ = self.run(|_| Ok(())).await;
    }

    /// Moves all that is in the log into `state.db`, so that a copy of that file alone is whole.
    pub async fn checkpoint(&self) -> Result<()> {
        self.run(|db| Ok(db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)).await
    }
}

fn serve(db: &Connection, queue: &mpsc::Receiver<Message>) {
    let mut writes = Vec::new();
    let mut due = None::<Instant>;
    loop {
        let wait = due.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        let work = match queue.recv_timeout(wait) {
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => None,
            Ok(Message::Run(work)) => Some(work),
            Ok(Message::Write(new)) => {
                new.into_iter().for_each(|write| replace_or_add(&mut writes, write));
                let due = *due.get_or_insert_with(|| Instant::now() + GATHER);
                if Instant::now() < due {
                    continue;
                }
                None
            }
        };
        match store(db, &writes) {
            Ok(()) => {
                writes.clear();
                due = None;
            }
            Err(error) => {
                tracing::error!("cannot write to the state database: {error}");
                due = Some(Instant::now() + RETRY);
            }
        }
        if let Some(work) = work {
            work(db);
        }
    }
}

fn replace_or_add(writes: &mut Vec<Write>, mut new: Write) {
    let earlier = writes.iter().position(|write| write.id == new.id).map(|index| writes.remove(index));
    if let Some(Write { change: RowChange::Put { console: unstored, .. }, .. }) = earlier
        && let RowChange::Put { console: console @ None, .. } = &mut new.change
    {
        *console = unstored;
    }
    writes.push(new);
}

fn store(db: &Connection, writes: &[Write]) -> rusqlite::Result<()> {
    // Not REPLACE, which would reset the columns that a later release has added.
    const UPSERT: &str = "INSERT INTO sandboxes (id, record, console) VALUES (?1, ?2, coalesce(?3, x''))
        ON CONFLICT (id) DO UPDATE
        SET record = ?2, console = coalesce(?3, console), rowid = (SELECT max(rowid) + 1 FROM sandboxes)";
    let transaction = db.unchecked_transaction()?;
    for Write { id, change, .. } in writes {
        match change {
            RowChange::Put { record, console } => db.execute(UPSERT, params![id, record, console])?,
            RowChange::Delete => db.execute("DELETE FROM sandboxes WHERE id = ?", [id])?,
        };
    }
    transaction.commit()
}
