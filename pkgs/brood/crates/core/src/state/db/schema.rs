//! The database's tables.
//!
//! After a rollback, an earlier release opens what a later one wrote. So the tables of a release never change, later
//! releases only add tables and columns with defaults, and a higher `user_version` is no reason to refuse.

use crate::error::Result;
use crate::refuse;
use rusqlite::Connection;
use std::path::Path;

/// This cannot go up, since the first release refuses to start on any higher version.
const VERSION: u32 = 2;

const TABLES: &str = "
    CREATE TABLE host (
        only INTEGER PRIMARY KEY CHECK (only = 1),
        id TEXT NOT NULL,
        preview_secret TEXT,
        warm_in_boot TEXT,
        drained_in_boot TEXT
    ) STRICT;
    CREATE TABLE templates (
        name TEXT PRIMARY KEY,
        image TEXT NOT NULL,
        spec TEXT NOT NULL,
        pool TEXT,
        declared INTEGER NOT NULL,
        pool_declared INTEGER NOT NULL,
        sizes TEXT NOT NULL DEFAULT '[]'
    ) STRICT;
    CREATE TABLE sandboxes (id TEXT PRIMARY KEY, record TEXT NOT NULL, console BLOB NOT NULL) STRICT;
    CREATE TABLE keys (name TEXT PRIMARY KEY, hash TEXT NOT NULL UNIQUE, about TEXT NOT NULL) STRICT;
";

/// The tables of later releases. They are made when first written to, so that an update also starts on a full disk.
///
/// The trigger is for a rollback to the first release, which knows of no last pause. It deletes the row of a crashed
/// sandbox when its history is full, and without the mark that would look like a removal by the owner.
pub const ADDITIONS: &str = "
    CREATE TABLE IF NOT EXISTS known_files (
        name TEXT PRIMARY KEY,
        outlived_crash INTEGER NOT NULL DEFAULT 0
    ) STRICT;
    CREATE TRIGGER IF NOT EXISTS mark_files_of_crashed_sandbox AFTER DELETE ON sandboxes
    WHEN iif(json_valid(old.record), old.record ->> '$.sandbox.end_cause', NULL)
        NOT IN ('exited', 'abandoned', 'deleted', 'timed_out')
    BEGIN
        UPDATE known_files SET outlived_crash = 1 WHERE name GLOB old.id || '-*';
    END;
    CREATE TABLE IF NOT EXISTS key_holders (
        name TEXT PRIMARY KEY,
        hash TEXT NOT NULL,
        was_declared INTEGER NOT NULL,
        is_declared INTEGER NOT NULL
    ) STRICT;
    CREATE TABLE IF NOT EXISTS template_builds (
        template TEXT PRIMARY KEY,
        spec_hash TEXT NOT NULL,
        id TEXT NOT NULL,
        started_at TEXT NOT NULL,
        finished_at TEXT NOT NULL,
        named_at TEXT NOT NULL
    ) STRICT;
";

pub fn connect(path: &Path) -> Result<Connection> {
    let mut db = Connection::open(path)?;
    // SQLite then needs no index file, which it would have to write at each start, even to a full disk.
    db.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
    let version: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version != 0 && version < VERSION {
        refuse!(Internal, "it has version {version}, which no release of brood wrote");
    }
    db.pragma_update(None, "journal_mode", "WAL")?;
    if version == 0 {
        let transaction = db.transaction()?;
        transaction.execute_batch(TABLES)?;
        transaction.pragma_update(None, "user_version", VERSION)?;
        transaction.commit()?;
    }
    Ok(db)
}
