//! What the database holds about the host as a whole.

use super::schema;
use super::thread::Db;
use crate::error::Result;
use crate::support::random_hex;
use std::collections::BTreeSet;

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

impl Db {
    pub async fn host_id(&self) -> Result<String> {
        self.run(|db| {
            db.execute("INSERT OR IGNORE INTO host (only, id) VALUES (1, ?)", [random_hex::<3>()])?;
            Ok(db.query_row("SELECT id FROM host", [], |row| row.get(0))?)
        })
        .await
    }

    /// Returns the id of the boot in which the mark was set.
    pub async fn mark(&self, mark: Mark) -> Result<Option<String>> {
        let query = format!("SELECT {} FROM host", mark.column());
        self.run(move |db| Ok(db.query_row(&query, [], |row| row.get(0))?)).await
    }

    pub async fn set_mark(&self, mark: Mark, boot: Option<String>) -> Result<()> {
        let query = format!("UPDATE host SET {} = ?", mark.column());
        self.run(move |db| Ok(db.execute(&query, [boot]).map(drop)?)).await
    }

    /// Returns what signs tokens, which is made on first use.
    pub async fn preview_secret(&self) -> Result<String> {
        self.run(|db| {
            let update = "UPDATE host SET preview_secret = ? WHERE preview_secret IS NULL";
            db.execute(update, [random_hex::<32>()])?;
            Ok(db.query_row("SELECT preview_secret FROM host", [], |row| row.get(0))?)
        })
        .await
    }

    /// Returns the names of the saved files that this database has heard of. See [`crate::state::kept`].
    pub async fn known_files(&self) -> Result<BTreeSet<String>> {
        self.file_names("SELECT name FROM known_files").await
    }

    /// Returns those of the known files that came from a sandbox whose row was deleted after it had crashed.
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
                // A name that is known already writes nothing, and so costs no sync.
                db.execute(
                    "INSERT INTO known_files (name) VALUES (?)
                        ON CONFLICT DO UPDATE SET outlived_crash = 0 WHERE outlived_crash",
                    [name],
                )?;
            }
            Ok(transaction.commit()?)
        })
        .await
    }
}
