//! The state database. It has a thread of its own, so that no sync to disk holds up a request.

mod keys;
mod schema;
mod templates;
#[cfg(test)]
mod tests;

pub use keys::Holder;
pub use templates::TemplateRow;

use crate::label::Record;
use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, params};
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// A write that nobody waits for gives others this long to join it in one sync to disk. That also keeps
/// its work out of the way of the reply that caused it.
const GATHER: Duration = Duration::from_millis(20);

/// Writes that failed, as on a full disk, are tried again after this long.
const RETRY: Duration = Duration::from_secs(5);

enum Job {
    Run(Box<dyn FnOnce(&Connection) + Send>),
    /// They are stored together or not at all.
    Write(Vec<Write>),
}

struct Write {
    id: String,
    /// The record and console. `None` deletes the row.
    row: Option<(String, Vec<u8>)>,
    _stored: oneshot::Sender<()>,
}

#[derive(Clone)]
pub struct Db(mpsc::Sender<Job>);

/// A state that the host is in for the rest of one boot.
#[derive(Clone, Copy)]
pub enum Mark {
    Warm,
    Drained,
}

impl Mark {
    fn column(self) -> &'static str {
        match self {
            Self::Warm => "warm_in_boot",
            Self::Drained => "drained_in_boot",
        }
    }
}

/// One row that cannot be read must not put all the others out of reach.
pub struct Rows<T> {
    pub readable: Vec<T>,
    /// The names or ids of those that are damaged, or from a later release. They are left as they are.
    pub unreadable: Vec<String>,
}

impl<T> Rows<T> {
    fn sort(what: &str, rows: Vec<(String, serde_json::Result<T>)>) -> Self {
        let mut sorted = Self { readable: Vec::new(), unreadable: Vec::new() };
        for (name, row) in rows {
            match row {
                Ok(row) => sorted.readable.push(row),
                Err(error) => {
                    tracing::warn!(
                        "the {what} {name} is left as it is, since its record cannot be read: {error}"
                    );
                    sorted.unreadable.push(name);
                }
            }
        }
        sorted
    }
}

impl Db {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join("state.db");
        let connection = schema::connect(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::Builder::new().name("db".into()).spawn(move || serve(&connection, &queue))?;
        Ok(Self(jobs))
    }

    /// Runs after all work that was handed in before it.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        let _ = self.0.send(Job::Run(Box::new(move |connection| _ = done.send(work(connection)))));
        outcome.await?.context("the state database failed")
    }

    /// For records whose truth a worker holds, so that nobody has to wait for them. The result closes
    /// once the row is stored, or a later write has replaced this one.
    fn write_behind(&self, id: String, row: Option<(String, Vec<u8>)>) -> oneshot::Receiver<()> {
        let (_stored, stored) = oneshot::channel();
        let _ = self.0.send(Job::Write(vec![Write { id, row, _stored }]));
        stored
    }

    /// Waits until what was written behind is on disk, or has failed.
    pub async fn flush(&self) {
        let _ = self.run(|_| Ok(())).await;
    }

    /// Moves all that is in the log into `state.db`, so that a copy of that file alone is whole.
    pub async fn checkpoint(&self) -> Result<()> {
        self.run(|db| Ok(db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)).await
    }

    pub async fn host_id(&self) -> Result<String> {
        self.run(|db| {
            db.execute("INSERT OR IGNORE INTO host (only, id) VALUES (1, ?)", [crate::random_hex::<3>()])?;
            Ok(db.query_row("SELECT id FROM host", [], |row| row.get(0))?)
        })
        .await
    }

    /// The id of its boot.
    pub async fn mark(&self, mark: Mark) -> Result<Option<String>> {
        let query = format!("SELECT {} FROM host", mark.column());
        self.run(move |db| Ok(db.query_row(&query, [], |row| row.get(0))?)).await
    }

    pub async fn set_mark(&self, mark: Mark, boot: Option<String>) -> Result<()> {
        let query = format!("UPDATE host SET {} = ?", mark.column());
        self.run(move |db| Ok(db.execute(&query, [boot]).map(drop)?)).await
    }

    /// Made on first use.
    pub async fn preview_secret(&self) -> Result<String> {
        self.run(|db| {
            db.execute(
                "UPDATE host SET preview_secret = ? WHERE preview_secret IS NULL",
                [crate::random_hex::<32>()],
            )?;
            Ok(db.query_row("SELECT preview_secret FROM host", [], |row| row.get(0))?)
        })
        .await
    }

    /// The names of the saved files that this database has heard of. See [`crate::kept`].
    pub async fn known_files(&self) -> Result<BTreeSet<String>> {
        self.file_names("SELECT name FROM known_files").await
    }

    /// Those of the known files that came from a sandbox whose row was deleted after it had crashed.
    pub async fn files_that_outlived_a_crash(&self) -> Result<BTreeSet<String>> {
        self.file_names("SELECT name FROM known_files WHERE outlived_crash").await
    }

    async fn file_names(&self, query: &'static str) -> Result<BTreeSet<String>> {
        self.run(move |db| {
            if !db.table_exists(None, "known_files")? {
                return Ok(BTreeSet::new());
            }
            let mut query = db.prepare(query)?;
            Ok(query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
        })
        .await
    }

    pub async fn change_known_files(&self, new: Option<String>, gone: Vec<String>) -> Result<()> {
        self.run(move |db| {
            let transaction = db.unchecked_transaction()?;
            db.execute_batch(schema::ADDITIONS)?;
            for name in gone {
                db.execute("DELETE FROM known_files WHERE name = ?", [name])?;
            }
            if let Some(name) = new {
                db.execute(
                    "INSERT INTO known_files (name) VALUES (?) ON CONFLICT DO UPDATE SET outlived_crash = 0",
                    [name],
                )?;
            }
            Ok(transaction.commit()?)
        })
        .await
    }

    /// In the order of their last change.
    pub async fn sandboxes(&self) -> Result<Rows<Record>> {
        self.run(|db| {
            let mut query = db.prepare("SELECT id, record FROM sandboxes ORDER BY rowid")?;
            let rows =
                query.query_map([], |row| Ok((row.get(0)?, Record::decode(row.get_ref(1)?.as_bytes()?))))?;
            Ok(Rows::sort("sandbox", rows.collect::<Result<_, _>>()?))
        })
        .await
    }

    /// The console as it was when the sandbox ended.
    pub async fn console(&self, id: String) -> Result<Vec<u8>> {
        self.run(move |db| {
            Ok(db.query_row("SELECT console FROM sandboxes WHERE id = ?", [id], |row| row.get(0))?)
        })
        .await
    }

    pub fn put_sandbox(&self, record: &Record, console: Vec<u8>) -> impl Future + use<> {
        self.write_behind(record.sandbox.id.clone(), Some((record.encode(), console)))
    }

    /// Queued at once, like any write. If it fails, it is tried again until another for the sandbox replaces it.
    pub fn commit_sandbox(
        &self,
        record: &Record,
        console: Vec<u8>,
    ) -> impl Future<Output = Result<()>> + use<> {
        self.commit(vec![(record, console)])
    }

    /// All of them or none.
    pub fn commit_new_sandboxes<'a>(
        &self,
        records: impl Iterator<Item = &'a Record>,
    ) -> futures_util::future::BoxFuture<'static, Result<()>> {
        Box::pin(self.commit(records.map(|record| (record, Vec::new())).collect()))
    }

    fn commit(&self, rows: Vec<(&Record, Vec<u8>)>) -> impl Future<Output = Result<()>> + use<> {
        let mut writes = Vec::new();
        let mut receipts = Vec::new();
        for (record, console) in rows {
            let (_stored, receipt) = oneshot::channel();
            writes.push(Write {
                id: record.sandbox.id.clone(),
                row: Some((record.encode(), console)),
                _stored,
            });
            receipts.push(receipt);
        }
        let _ = self.0.send(Job::Write(writes));
        let db = self.clone();
        async move {
            db.flush().await;
            let are_stored =
                receipts.iter_mut().all(|it| it.try_recv() == Err(oneshot::error::TryRecvError::Closed));
            ensure!(are_stored, "cannot write to the state database; see `journalctl -u brood`");
            Ok(())
        }
    }

    pub fn delete_sandbox(&self, id: String) {
        self.write_behind(id, None);
    }
}

fn serve(db: &Connection, queue: &mpsc::Receiver<Job>) {
    let (mut writes, mut due) = (Vec::<Write>::new(), None::<Instant>);
    loop {
        let wait = due.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        let work = match queue.recv_timeout(wait) {
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => None,
            Ok(Job::Run(work)) => Some(work),
            Ok(Job::Write(new)) => {
                writes.retain(|earlier| new.iter().all(|write| write.id != earlier.id));
                writes.extend(new);
                if Instant::now() < *due.get_or_insert_with(|| Instant::now() + GATHER) {
                    continue;
                }
                None
            }
        };
        due = store(db, &writes).map(|()| writes.clear()).err().map(|error| {
            tracing::error!("cannot write to the state database: {error}");
            Instant::now() + RETRY
        });
        work.into_iter().for_each(|work| work(db));
    }
}

fn store(db: &Connection, writes: &[Write]) -> rusqlite::Result<()> {
    let transaction = db.unchecked_transaction()?;
    for Write { id, row, .. } in writes {
        match row {
            Some((record, console)) => {
                // Not REPLACE, which would reset the columns that a later release has added.
                let upsert =
                    "INSERT INTO sandboxes (id, record, console) VALUES (?1, ?2, ?3) ON CONFLICT (id)
                    DO UPDATE SET record = ?2, console = ?3, rowid = (SELECT max(rowid) + 1 FROM sandboxes)";
                db.execute(upsert, params![id, record, console])?
            }
            None => db.execute("DELETE FROM sandboxes WHERE id = ?", [id])?,
        };
    }
    transaction.commit()
}
