//! The rows of sandboxes.

use super::rows::Rows;
use super::thread::{Db, Receipt, RowChange};
use crate::error::Result;
use crate::refuse;
use crate::state::record::Record;

fn put(record: &Record, console: Option<Vec<u8>>) -> (String, RowChange) {
    (record.sandbox.id.clone(), RowChange::Put { record: record.encode(), console })
}

impl Db {
    /// Returns the records in the order of their last change.
    pub async fn sandboxes(&self) -> Result<Rows<Record>> {
        self.run(|db| {
            let mut query = db.prepare("SELECT id, record FROM sandboxes ORDER BY rowid")?;
            let rows =
                query.query_map([], |row| Ok((row.get(0)?, Record::decode(row.get_ref(1)?.as_bytes()?))))?;
            Ok(Rows::sort("sandbox", rows.collect::<Result<_, _>>()?))
        })
        .await
    }

    /// Returns the console as it was when the sandbox last stopped running.
    pub async fn console(&self, id: String) -> Result<Vec<u8>> {
        self.run(move |db| {
            Ok(db.query_row("SELECT console FROM sandboxes WHERE id = ?", [id], |row| row.get(0))?)
        })
        .await
    }

    /// Has the rows that are queued written, and says whether the sandbox then has one, even one that cannot be read.
    pub async fn has_sandbox(&self, id: String) -> Result<bool> {
        self.run(move |db| Ok(db.prepare("SELECT 1 FROM sandboxes WHERE id = ?")?.exists([id])?)).await
    }

    /// Queues the row, for a record whose truth a worker's files hold meanwhile. With no console, it keeps its own.
    pub fn put_sandbox(&self, record: &Record, console: Option<Vec<u8>>) -> Receipt {
        self.write_behind(vec![put(record, console)]).remove(0)
    }

    /// Returns once the row is on disk. After a failure it is still tried again, until another write replaces it.
    pub async fn commit_sandbox(&self, record: &Record, console: Option<Vec<u8>>) -> Result<()> {
        self.commit(vec![put(record, console)]).await
    }

    /// Stores the first rows of these sandboxes: all of them, or none.
    pub async fn commit_new_sandboxes(&self, records: &[Record]) -> Result<()> {
        let committed = self.commit(records.iter().map(|record| put(record, None)).collect()).await;
        if committed.is_err() {
            records.iter().for_each(|record| self.delete_sandbox(record.sandbox.id.clone()));
        }
        committed
    }

    async fn commit(&self, changes: Vec<(String, RowChange)>) -> Result<()> {
        let mut receipts = self.write_behind(changes);
        self.flush().await;
        if !receipts.iter_mut().all(Receipt::is_over) {
            refuse!(Internal, "cannot write to the state database; see `journalctl -u brood`");
        }
        Ok(())
    }

    pub fn delete_sandbox(&self, id: String) {
        self.write_behind(vec![(id, RowChange::Delete)]);
    }
}
