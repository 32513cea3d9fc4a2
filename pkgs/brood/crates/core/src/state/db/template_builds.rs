//! Which build each template came from.
//!
//! This has a table of its own, because the first release writes rows of `templates` without naming their columns.
//! That release also replaces templates and leaves this table alone, so a row counts only for the spec that it names.

use super::schema;
use crate::clock;
use crate::error::Result;
use crate::state::spec::Spec;
use crate::support::random_hex;
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const TABLE: &str = "template_builds";

#[derive(Clone, Serialize, Deserialize)]
pub struct BuildRecord {
    /// All the tags of one build have the same id.
    pub id: String,
    pub started_at: String,
    pub finished_at: String,
    /// When the build got this name or tag.
    pub named_at: String,
}

impl BuildRecord {
    /// Makes the record of a build that begins now.
    pub fn begin() -> Self {
        Self::at(&random_hex::<16>(), clock::timestamp(Duration::ZERO))
    }

    /// Makes a record whose id is the first 32 of these hex digits, in the form of a UUID.
    pub fn at(hex: &str, time: String) -> Self {
        let id = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..32]].join("-");
        Self { id, started_at: time.clone(), finished_at: time.clone(), named_at: time }
    }

    pub fn finished_now(self) -> Self {
        let now = clock::timestamp(Duration::ZERO);
        Self { finished_at: now.clone(), named_at: now, ..self }
    }
}

pub(super) fn read(db: &Connection, template: &str, spec: &Spec) -> Result<Option<BuildRecord>> {
    if !db.table_exists(None, TABLE)? {
        return Ok(None);
    }
    let query = "SELECT id, started_at, finished_at, named_at FROM template_builds
        WHERE template = ? AND spec_hash = ?";
    let record = |row: &Row| {
        Ok(BuildRecord {
            id: row.get("id")?,
            started_at: row.get("started_at")?,
            finished_at: row.get("finished_at")?,
            named_at: row.get("named_at")?,
        })
    };
    Ok(db.query_row(query, [template, &spec.hash("")], record).optional()?)
}

pub(super) fn write(db: &Connection, template: &str, spec: &Spec, build: &BuildRecord) -> Result<()> {
    db.execute_batch(schema::ADDITIONS)?;
    let upsert = "INSERT INTO template_builds (template, spec_hash, id, started_at, finished_at, named_at)
        VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (template)
        DO UPDATE SET spec_hash = ?2, id = ?3, started_at = ?4, finished_at = ?5, named_at = ?6";
    let BuildRecord { id, started_at, finished_at, named_at } = build;
    db.execute(upsert, params![template, spec.hash(""), id, started_at, finished_at, named_at])?;
    Ok(())
}

pub(super) fn delete(db: &Connection, template: &str) -> Result<()> {
    if db.table_exists(None, TABLE)? {
        db.execute("DELETE FROM template_builds WHERE template = ?", [template])?;
    }
    Ok(())
}
