//! The rows of API keys.

use super::rows::Rows;
use super::schema;
use super::thread::Db;
use crate::error::Result;
use brood_api::{ApiKey, lenient};
use rusqlite::params;
use std::collections::BTreeMap;

/// The key that last had a name.
#[derive(Clone, PartialEq)]
pub struct KeyHolder {
    pub hash: String,
    /// Whether the configuration has ever declared it.
    pub was_declared: bool,
    /// Whether the configuration still declared it when that was last read.
    pub is_declared: bool,
}

impl Db {
    /// Reads the stored keys, each after the hash of its secret.
    pub async fn keys(&self) -> Result<Vec<(String, ApiKey)>> {
        self.run(|db| {
            let mut query = db.prepare("SELECT name, hash, about FROM keys")?;
            let rows = query.query_map([], |row| {
                let hash: String = row.get(1)?;
                let about = lenient::from_slice(row.get_ref(2)?.as_bytes()?);
                Ok((row.get(0)?, about.map(|about| (hash, about))))
            })?;
            Ok(Rows::sort("key", rows.collect::<Result<_, _>>()?).readable)
        })
        .await
    }

    /// Stores a key, in place of any stored key of its name that is not in force.
    pub async fn put_key(&self, hash: String, about: &ApiKey) -> Result<()> {
        let values = [about.name.clone(), hash, serde_json::to_string(about)?];
        let insert = "INSERT INTO keys (name, hash, about) VALUES (?1, ?2, ?3)
            ON CONFLICT (name) DO UPDATE SET hash = ?2, about = ?3";
        self.run(move |db| Ok(db.execute(insert, values).map(drop)?)).await
    }

    pub async fn rotate_key(&self, name: String, hash: String, created_at: String) -> Result<()> {
        let update = "UPDATE keys SET hash = ?2, about = json_set(about, '$.created_at', ?3) WHERE name = ?1";
        self.run(move |db| Ok(db.execute(update, [name, hash, created_at]).map(drop)?)).await
    }

    pub async fn delete_key(&self, name: String) -> Result<()> {
        self.run(move |db| Ok(db.execute("DELETE FROM keys WHERE name = ?", [name]).map(drop)?)).await
    }

    /// Reads which key last had each name.
    pub async fn key_holders(&self) -> Result<BTreeMap<String, KeyHolder>> {
        self.run(|db| {
            if !db.table_exists(None, "key_holders")? {
                return Ok(BTreeMap::new());
            }
            let mut query = db.prepare("SELECT name, hash, was_declared, is_declared FROM key_holders")?;
            let rows = query.query_map([], |row| {
                let (name, hash, was_declared, is_declared) = row.try_into()?;
                Ok((name, KeyHolder { hash, was_declared, is_declared }))
            })?;
            Ok(rows.collect::<Result<_, _>>()?)
        })
        .await
    }

    pub async fn put_key_holders(&self, holders: BTreeMap<String, KeyHolder>) -> Result<()> {
        self.run(move |db| {
            let transaction = db.unchecked_transaction()?;
            db.execute_batch(schema::ADDITIONS)?;
            for (name, KeyHolder { hash, was_declared, is_declared }) in holders {
                let upsert =
                    "INSERT INTO key_holders (name, hash, was_declared, is_declared) VALUES (?1, ?2, ?3, ?4)
                    ON CONFLICT (name) DO UPDATE SET hash = ?2, was_declared = ?3, is_declared = ?4";
                db.execute(upsert, params![name, hash, was_declared, is_declared])?;
            }
            Ok(transaction.commit()?)
        })
        .await
    }
}
