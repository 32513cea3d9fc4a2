//! The state database. It has a thread of its own, so that no sync to disk holds up a request.

use crate::label::Record;
use crate::template::Spec;
use anyhow::{Context, Result, ensure};
use brood_proto::api::{ApiKey, SetPool};
use brood_proto::zygote::Shape;
use rusqlite::{Connection, params};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use tokio::sync::oneshot;

/// Entry N takes `user_version` from N to N + 1. Released entries never change.
const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE host (only INTEGER PRIMARY KEY CHECK (only = 1), id TEXT NOT NULL) STRICT;
    CREATE TABLE templates (
        name TEXT PRIMARY KEY,
        image TEXT NOT NULL,
        spec TEXT NOT NULL,
        pool TEXT,
        declared INTEGER NOT NULL,
        pool_declared INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, record TEXT NOT NULL, console BLOB NOT NULL) STRICT;
",
    "
    ALTER TABLE templates ADD COLUMN sizes TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE host ADD COLUMN preview_secret TEXT;
    ALTER TABLE host ADD COLUMN warm_in_boot TEXT;
    ALTER TABLE host ADD COLUMN drained_in_boot TEXT;
    CREATE TABLE keys (name TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, about TEXT NOT NULL) STRICT;
",
];

/// A write that nobody waits for gives others this long to join it in one sync to disk. That also keeps
/// its work out of the way of the reply that caused it.
const GATHER: Duration = Duration::from_millis(20);

/// Writes that failed, as on a full disk, are tried again after this long.
const RETRY: Duration = Duration::from_secs(5);

enum Job {
    Run(Box<dyn FnOnce(&Connection) + Send>),
    Write(Write),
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

#[derive(Clone)]
pub struct TemplateRow {
    pub name: String,
    pub image: String,
    pub spec: Spec,
    pub pool: Option<SetPool>,
    pub declared: bool,
    pub pool_declared: bool,
    /// The other sizes whose snapshots are kept, oldest first.
    pub sizes: Vec<Shape>,
}

impl Db {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join("state.db");
        let connection = connect(&path).with_context(|| format!("cannot open {}", path.display()))?;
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
        let _ = self.0.send(Job::Write(Write { id, row, _stored }));
        stored
    }

    /// Waits until what was written behind is on disk, or has failed.
    pub async fn flush(&self) {
        let _ = self.run(|_| Ok(())).await;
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

    /// Each with the hash of its secret.
    pub async fn keys(&self) -> Result<Vec<(String, ApiKey)>> {
        self.run(|db| {
            let mut query = db.prepare("SELECT hash, about FROM keys")?;
            let key =
                |row: &rusqlite::Row| Ok((row.get(0)?, serde_json::from_str(&row.get::<_, String>(1)?)?));
            query.query_and_then([], key)?.collect()
        })
        .await
    }

    pub async fn put_key(&self, hash: String, about: &ApiKey) -> Result<()> {
        let values = [about.name.clone(), hash, serde_json::to_string(about)?];
        self.run(move |db| Ok(db.execute("INSERT INTO keys VALUES (?, ?, ?)", values).map(drop)?)).await
    }

    pub async fn delete_key(&self, name: String) -> Result<()> {
        self.run(move |db| Ok(db.execute("DELETE FROM keys WHERE name = ?", [name]).map(drop)?)).await
    }

    pub async fn templates(&self) -> Result<Vec<TemplateRow>> {
        self.run(|db| {
            let mut query =
                db.prepare("SELECT name, image, spec, pool, declared, pool_declared, sizes FROM templates")?;
            let rows = query.query_and_then([], |row| {
                Ok(TemplateRow {
                    name: row.get(0)?,
                    image: row.get(1)?,
                    spec: serde_json::from_str(&row.get::<_, String>(2)?)?,
                    pool: row
                        .get::<_, Option<String>>(3)?
                        .as_deref()
                        .map(serde_json::from_str)
                        .transpose()?,
                    declared: row.get(4)?,
                    pool_declared: row.get(5)?,
                    sizes: serde_json::from_str(&row.get::<_, String>(6)?)?,
                })
            })?;
            rows.collect()
        })
        .await
    }

    pub async fn put_template(&self, row: TemplateRow) -> Result<()> {
        self.run(move |db| {
            let pool = row.pool.as_ref().map(serde_json::to_string).transpose()?;
            let values = params![
                row.name,
                row.image,
                serde_json::to_string(&row.spec)?,
                pool,
                row.declared,
                row.pool_declared,
                serde_json::to_string(&row.sizes)?
            ];
            Ok(db.execute("REPLACE INTO templates VALUES (?, ?, ?, ?, ?, ?, ?)", values).map(drop)?)
        })
        .await
    }

    pub async fn delete_template(&self, name: String) -> Result<()> {
        self.run(move |db| Ok(db.execute("DELETE FROM templates WHERE name = ?", [name]).map(drop)?)).await
    }

    /// In the order of their last change, and whether any could not be read.
    pub async fn sandboxes(&self) -> Result<(Vec<Record>, bool)> {
        self.run(|db| {
            let mut query = db.prepare("SELECT record FROM sandboxes ORDER BY rowid")?;
            let rows: Vec<String> = query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?;
            // One bad row must not put every running sandbox out of reach.
            let complain = |error: &serde_json::Error| tracing::warn!("skipping a sandbox's record: {error}");
            let records: Vec<_> =
                rows.iter().filter_map(|row| serde_json::from_str(row).inspect_err(complain).ok()).collect();
            let skipped = records.len() < rows.len();
            Ok((records, skipped))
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
        let (mut stored, db) =
            (self.write_behind(record.sandbox.id.clone(), Some((record.encode(), console))), self.clone());
        async move {
            db.flush().await;
            let is_stored = stored.try_recv() == Err(oneshot::error::TryRecvError::Closed);
            ensure!(is_stored, "cannot write to the state database; see `journalctl -u brood`");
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
            Ok(Job::Write(write)) => {
                writes.retain(|earlier| earlier.id != write.id);
                writes.push(write);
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
                db.execute("REPLACE INTO sandboxes VALUES (?, ?, ?)", params![id, record, console])?
            }
            None => db.execute("DELETE FROM sandboxes WHERE id = ?", [id])?,
        };
    }
    transaction.commit()
}

fn connect(path: &Path) -> Result<Connection> {
    let mut db = Connection::open(path)?;
    // SQLite then needs no index file, which it would have to write at each start, even to a full disk.
    db.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    let version = db.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))? as usize;
    ensure!(version <= MIGRATIONS.len(), "it has version {version}, from a later release of brood");
    db.pragma_update(None, "journal_mode", "WAL")?;
    for (next, migration) in (1u32..).zip(MIGRATIONS).skip(version) {
        let transaction = db.transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", next)?;
        transaction.commit()?;
    }
    Ok(db)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_version_1_stored_opens_whole() {
        let folder = tempfile::tempdir().unwrap();
        Connection::open(folder.path().join("state.db"))
            .unwrap()
            .execute_batch(include_str!("db-v1.sql"))
            .unwrap();
        let db = Db::open(folder.path()).unwrap();
        assert_eq!(db.host_id().await.unwrap(), "a1b2c3");
        let template = db.templates().await.unwrap().remove(0);
        assert_eq!(template.pool, Some(SetPool { hot: Some(4), max_parked: Some(9), ..SetPool::default() }));
        assert_eq!((template.spec.config.cmd, template.spec.disk_mib), (vec!["bash".to_owned()], 1024));
        let Record { sandbox, key, .. } = db.sandboxes().await.unwrap().0.remove(0);
        assert_eq!(
            (&*key.unwrap().name, sandbox.limits.cpus, &*sandbox.metadata["job"]),
            ("once", Some(0.5), "7")
        );
        assert_eq!(sandbox.end_reason.as_deref(), Some("the guest reset itself"));
        assert_eq!(db.console(sandbox.id).await.unwrap(), b"bye");
    }

    #[tokio::test]
    async fn writes_that_fail_are_kept_and_the_last_of_each_row_counts() {
        let folder = tempfile::tempdir().unwrap();
        Connection::open(folder.path().join("state.db"))
            .unwrap()
            .execute_batch(include_str!("db-v1.sql"))
            .unwrap();
        let db = Db::open(folder.path()).unwrap();
        let freeze = async |frozen: bool| {
            db.run(move |db| Ok(db.pragma_update(None, "query_only", frozen)?)).await.unwrap()
        };
        let record = db.sandboxes().await.unwrap().0.remove(0);
        freeze(true).await;
        db.delete_sandbox(record.sandbox.id.clone());
        let stored = db.put_sandbox(&record, b"later".into());
        assert_eq!(db.console(record.sandbox.id.clone()).await.unwrap(), b"bye");
        freeze(false).await;
        db.flush().await;
        stored.await;
        assert_eq!(db.console(record.sandbox.id).await.unwrap(), b"later");
    }

    #[test]
    fn a_later_version_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.db");
        connect(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        assert!(connect(&path).unwrap_err().to_string().contains("later release"));
    }
}
