use super::*;
use crate::state::released::assert_has_all_of;
use rusqlite::Connection;
use tempfile::TempDir;

const PAUSED: &str = "a4fcddbe81b1e968a6f5";

/// The first release's database, after these statements.
fn released(changes: &str) -> (Db, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let connection = Connection::open(folder.path().join("state.db")).unwrap();
    connection.execute_batch(include_str!("../../../released/state.sql")).unwrap();
    connection.execute_batch(changes).unwrap();
    drop(connection);
    (Db::open(folder.path()).unwrap(), folder)
}

async fn column(db: &Db, query: &'static str) -> Vec<String> {
    let texts = db
        .run(move |db| Ok(db.prepare(query)?.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?));
    texts.await.unwrap()
}

async fn rewrite_all(db: &Db) {
    for record in db.sandboxes().await.unwrap().readable {
        db.commit_sandbox(&record, None).await.unwrap();
    }
    for row in db.templates().await.unwrap().readable {
        db.put_template(row).await.unwrap();
    }
}

#[tokio::test]
async fn what_the_first_release_stored_opens_whole_and_stays_readable_for_it() {
    let (db, _folder) = released("");
    assert_eq!(db.host_id().await.unwrap(), "a4fcdd");
    assert_eq!(db.keys().await.unwrap()[0].1.quotas.sandboxes, 7);
    let sandboxes = db.sandboxes().await.unwrap().readable;
    assert_eq!(sandboxes.len(), 4);
    assert_eq!(sandboxes[0].sandbox.volumes[0].volume, "data@ann");
    assert_eq!(db.templates().await.unwrap().readable.len(), 3);

    let all = "SELECT record FROM sandboxes UNION ALL SELECT spec FROM templates";
    let before = column(&db, all).await;
    rewrite_all(&db).await;
    db.change_known_files(Some("a".into()), Vec::new()).await.unwrap();
    for (written, released) in column(&db, all).await.iter().zip(before) {
        assert_has_all_of(written, released.as_bytes());
    }
    assert_eq!(column(&db, "SELECT user_version || '' FROM pragma_user_version").await, ["2"]);
}

#[tokio::test]
async fn what_a_later_release_added_survives_a_rollback() {
    let (db, _folder) = released(
        "PRAGMA user_version = 9;
        ALTER TABLE sandboxes ADD COLUMN region TEXT DEFAULT 'none';
        UPDATE sandboxes SET region = 'north', record = json_set(record, '$.sandbox.limits.gpus', 2);
        UPDATE templates SET spec = json_set(spec, '$.shape.gpus', 2), pool = json_set(pool, '$.warm', 3);
        UPDATE keys SET about = json_set(about, '$.quotas.gpus', 2);
        INSERT INTO sandboxes (id, record, console) VALUES ('later', '{\"sandbox\": \"of another kind\"}', x'');
        INSERT INTO templates VALUES ('later', '', '[]', NULL, 0, 0, '[]');",
    );
    assert_eq!(db.sandboxes().await.unwrap().unreadable, ["later"]);
    assert_eq!(db.templates().await.unwrap().unreadable, ["later"]);
    assert_eq!(db.keys().await.unwrap().len(), 1);
    rewrite_all(&db).await;
    db.rotate_key("ann".into(), "hash".into(), "now".into()).await.unwrap();

    let sandboxes =
        "SELECT region || (record ->> '$.sandbox.limits.gpus') FROM sandboxes WHERE id != 'later'";
    assert_eq!(column(&db, sandboxes).await, ["north2"; 4]);
    let tiny = "SELECT (spec ->> '$.shape.gpus') || (pool ->> '$.warm') FROM templates WHERE name = 'tiny'";
    assert_eq!(column(&db, tiny).await, ["23"]);
    assert_eq!(column(&db, "SELECT hash || (about ->> '$.quotas.gpus') FROM keys").await, ["hash2"]);
}

#[tokio::test]
async fn writes_that_fail_are_kept_and_the_last_of_each_row_counts() {
    let (db, _folder) = released("UPDATE sandboxes SET console = x'627965'");
    let freeze = async |frozen: bool| {
        db.run(move |db| Ok(db.pragma_update(None, "query_only", frozen)?)).await.unwrap()
    };
    let record = db.sandboxes().await.unwrap().readable.remove(0);
    freeze(true).await;
    db.delete_sandbox(PAUSED.into());
    db.put_sandbox(&record, Some(b"later".into()));
    // This one takes its place, and must not lose its console.
    let mut stored = db.put_sandbox(&record, None);
    assert_eq!(db.console(PAUSED.into()).await.unwrap(), b"bye");
    freeze(false).await;
    db.flush().await;
    stored.wait().await;
    assert_eq!(db.console(PAUSED.into()).await.unwrap(), b"later");
    assert_eq!(db.sandboxes().await.unwrap().readable[3].sandbox.id, PAUSED);
}

#[tokio::test]
async fn a_builds_record_ends_when_the_first_release_replaces_its_template() {
    let (db, _folder) = released("");
    let recorded = async || db.templates().await.unwrap().readable.into_iter().find_map(|row| row.build);
    let row = db.templates().await.unwrap().readable.remove(0);
    let build = BuildRecord::begin();
    db.put_template(TemplateRow { build: Some(build.clone()), ..row }).await.unwrap();
    assert_eq!(recorded().await.unwrap().id, build.id);

    // Like that release's statement, this one names no columns.
    let replace = "REPLACE INTO templates
        SELECT name, image, json_set(spec, '$.disk_mib', 77), pool, declared, pool_declared, sizes FROM templates";
    db.run(move |db| Ok(db.execute(replace, [])?)).await.unwrap();
    assert!(recorded().await.is_none());
}
