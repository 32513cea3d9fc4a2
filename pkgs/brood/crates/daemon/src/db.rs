//! The state database. It has a thread of its own, so that no sync to disk holds up a request.

use crate::template::Spec;
use anyhow::{Context, Result, ensure};
use brood_pool::Target;
use brood_proto::api::Sandbox;
use rusqlite::{Connection, params};
use std::path::Path;
use std::sync::mpsc;
use tokio::sync::oneshot;

/// Entry N takes `user_version` from N to N + 1. Released entries never change.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE host (only INTEGER PRIMARY KEY CHECK (only = 1), id TEXT NOT NULL) STRICT;
    CREATE TABLE templates (
        name TEXT PRIMARY KEY,
        image TEXT NOT NULL,
        spec TEXT NOT NULL,
        hot INTEGER,
        parked INTEGER,
        declared INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, record TEXT NOT NULL, console BLOB NOT NULL) STRICT;
"];

type Job = Box<dyn FnOnce(&Connection) + Send>;

#[derive(Clone)]
pub struct Db(mpsc::Sender<Job>);

#[derive(Clone)]
pub struct TemplateRow {
    pub name: String,
    pub image: String,
    pub spec: Spec,
    pub pool: Option<Target>,
    pub declared: bool,
}

impl Db {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join("state.db");
        let connection = connect(&path).with_context(|| format!("cannot open {}", path.display()))?;
        let (jobs, queue) = mpsc::channel::<Job>();
        std::thread::Builder::new()
            .name("db".into())
            .spawn(move || queue.iter().for_each(|job| job(&connection)))?;
        Ok(Self(jobs))
    }

    /// Runs after all work that was handed in before it.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, outcome) = oneshot::channel();
        let _ = self.0.send(Box::new(move |connection| _ = done.send(work(connection))));
        outcome.await?.context("the state database failed")
    }

    /// For records whose truth a worker holds, so that nobody has to wait for them.
    fn write_behind(&self, work: impl FnOnce(&Connection) -> Result<usize> + Send + 'static) {
        let _ = self.0.send(Box::new(|connection| {
            if let Err(error) = work(connection) {
                tracing::error!("cannot write to the state database: {error:#}");
            }
        }));
    }

    pub async fn host_id(&self) -> Result<String> {
        self.run(|db| {
            db.execute("INSERT OR IGNORE INTO host VALUES (1, ?)", [crate::random_hex::<3>()])?;
            Ok(db.query_row("SELECT id FROM host", [], |row| row.get(0))?)
        })
        .await
    }

    pub async fn templates(&self) -> Result<Vec<TemplateRow>> {
        self.run(|db| {
            let mut query = db.prepare("SELECT name, image, spec, hot, parked, declared FROM templates")?;
            let rows = query.query_and_then([], |row| {
                let sizes = Option::zip(row.get(3)?, row.get(4)?);
                Ok(TemplateRow {
                    name: row.get(0)?,
                    image: row.get(1)?,
                    spec: serde_json::from_str(&row.get::<_, String>(2)?)?,
                    pool: sizes.map(|(hot, parked)| Target { hot, parked }),
                    declared: row.get(5)?,
                })
            })?;
            rows.collect()
        })
        .await
    }

    pub async fn put_template(&self, row: TemplateRow) -> Result<()> {
        self.run(move |db| {
            let (hot, parked) = row.pool.map(|pool| (pool.hot, pool.parked)).unzip();
            let values =
                params![row.name, row.image, serde_json::to_string(&row.spec)?, hot, parked, row.declared];
            Ok(db.execute("REPLACE INTO templates VALUES (?, ?, ?, ?, ?, ?)", values).map(drop)?)
        })
        .await
    }

    pub async fn delete_template(&self, name: String) -> Result<()> {
        self.run(move |db| Ok(db.execute("DELETE FROM templates WHERE name = ?", [name]).map(drop)?)).await
    }

    pub async fn sandboxes(&self) -> Result<Vec<Sandbox>> {
        self.run(|db| {
            let mut query = db.prepare("SELECT record FROM sandboxes")?;
            query.query_and_then([], |row| Ok(serde_json::from_str(&row.get::<_, String>(0)?)?))?.collect()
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

    pub fn put_sandbox(&self, record: Sandbox, console: Vec<u8>) {
        self.write_behind(move |db| {
            let values = params![record.id, serde_json::to_string(&record)?, console];
            Ok(db.execute("REPLACE INTO sandboxes VALUES (?, ?, ?)", values)?)
        });
    }

    pub fn delete_sandbox(&self, id: String) {
        self.write_behind(move |db| Ok(db.execute("DELETE FROM sandboxes WHERE id = ?", [id])?));
    }
}

fn connect(path: &Path) -> Result<Connection> {
    let mut db = Connection::open(path)?;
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
        assert_eq!(template.pool, Some(Target { hot: 4, parked: 1 }));
        assert_eq!((template.spec.config.cmd, template.spec.disk_mib), (vec!["bash".to_owned()], 1024));
        let sandbox = db.sandboxes().await.unwrap().remove(0);
        assert_eq!(sandbox.end_reason.as_deref(), Some("the guest reset itself"));
        assert_eq!(db.console(sandbox.id).await.unwrap(), b"bye");
    }

    #[test]
    fn a_later_version_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state.db");
        connect(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        assert!(connect(&path).unwrap_err().to_string().contains("later release"));
    }
}
