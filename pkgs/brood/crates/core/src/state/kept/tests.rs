//! Each test starts a keeper again and again on one state folder, as daemons of different releases would leave it.

use super::*;
use crate::state::db::Db;
use crate::state::record::Record;
use crate::state::store::{ArtifactKind, Store, names_in};
use brood_api::{EndCause, SandboxState};
use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;
use tempfile::TempDir;

struct Host {
    folder: TempDir,
    store: Arc<Store>,
    db: Db,
    _db_folder: TempDir,
}

impl Host {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path()).unwrap();
        let _db_folder = tempfile::tempdir().unwrap();
        Self { db: Db::open(_db_folder.path()).unwrap(), folder, store, _db_folder }
    }

    fn lose_database(&mut self) {
        self._db_folder = tempfile::tempdir().unwrap();
        self.db = Db::open(self._db_folder.path()).unwrap();
    }

    /// Writes the files of a pause, and returns its record.
    fn pause(&self, name: &str, time: &str) -> Record {
        let mut record = Record { saved: Some(name.into()), ..running() };
        record.sandbox.state = SandboxState::Paused;
        record.sandbox.paused_at = Some(time.into());
        let saved = self.store.folder(ArtifactKind::Saved).join(name);
        fs::create_dir(&saved).unwrap();
        fs::write(saved.join("memory"), name).unwrap();
        fs::write(&self.store.image(&record.image_id).path, "root").unwrap();
        record
    }

    /// As any release does with files that no row needs.
    fn empty_the_store(&self) {
        for folder in [ArtifactKind::Saved, ArtifactKind::Image].map(|kind| self.store.folder(kind)) {
            fs::remove_dir_all(&folder).unwrap();
            fs::create_dir(folder).unwrap();
        }
    }

    async fn start(&self, rows: &[Record]) -> Keeper {
        let keeper = Keeper::new(self.store.clone(), self.db.clone());
        keeper.match_rows(rows, &[], &BTreeSet::new()).await.unwrap();
        let saved = rows.iter().filter_map(|row| row.saved.as_ref());
        let _held = Vec::from_iter(saved.map(|name| self.store.hold(ArtifactKind::Saved, name)));
        keeper.rescue_strays(BTreeSet::new(), rows.is_empty()).await.unwrap();
        keeper
    }

    async fn keep(&self, record: &Record) {
        let keeper = self.start(std::slice::from_ref(record)).await;
        keeper.keep(KeptItem::Sandbox(record.clone().into())).await.unwrap();
    }

    fn entries(&self) -> Vec<String> {
        names_in(&self.folder.path().join("kept")).unwrap()
    }

    fn memory(&self, name: &str) -> String {
        fs::read_to_string(self.store.folder(ArtifactKind::Saved).join(name).join("memory")).unwrap()
    }
}

fn running() -> Record {
    Record::decode(include_bytes!("../../../released/lease.json")).unwrap()
}

fn ended(cause: EndCause) -> Record {
    let mut record = running();
    record.sandbox.state = SandboxState::Ended;
    record.sandbox.end_cause = Some(cause);
    record
}

#[tokio::test]
async fn a_last_pause_outlasts_a_rollback_unless_its_owner_has_ended_the_sandbox() {
    let rows_and_fates = [
        (vec![running()], true),
        (vec![ended(EndCause::Killed)], true),
        (vec![ended(EndCause::TimedOut)], false),
        (vec![], false),
    ];
    for (rows, stays) in rows_and_fates {
        let host = Host::new();
        host.keep(&host.pause("first", "1")).await;
        host.empty_the_store();
        let keeper = host.start(&rows).await;
        assert_eq!(keeper.current(&sandbox_subject(&running().sandbox.id)).is_some(), stays);
        assert_eq!((host.entries().len(), keeper.unclaimed().len()), (stays.into(), 0));
        assert!(!stays || host.memory("first") == "first");
    }
}

#[tokio::test]
async fn a_last_pause_is_unclaimed_if_a_rollback_has_forgotten_its_crash() {
    use EndCause::*;
    let id = running().sandbox.id;
    let crashes = [OutOfMemory, Panicked, Seccomp, Killed, HostRestarted, Failed];
    for cause in crashes.into_iter().chain([Exited, Abandoned, Deleted, TimedOut]) {
        let host = Host::new();
        let name = format!("{id}-1");
        host.keep(&host.pause(&name, "1")).await;
        host.db.commit_sandbox(&ended(cause), None).await.unwrap();
        host.db.delete_sandbox(id.clone());
        host.empty_the_store();

        let unclaimed = Vec::from_iter(host.start(&[]).await.unclaimed().into_iter().map(|entry| entry.name));
        let expected = if cause.is_crash() { vec![name] } else { Vec::new() };
        assert_eq!(unclaimed, expected, "{cause}");
        assert_eq!(host.entries(), expected, "{cause}");
    }
}

#[tokio::test]
async fn a_new_pause_replaces_the_last() {
    let host = Host::new();
    host.keep(&host.pause("first", "1")).await;
    host.keep(&host.pause("second", "2")).await;
    assert_eq!(host.entries(), ["second"]);
}

#[tokio::test]
async fn what_a_lost_database_knew_is_unclaimed_until_that_comes_back() {
    // The first release made no entries.
    for has_entry in [true, false] {
        let mut host = Host::new();
        let record = host.pause("first", "1");
        if has_entry {
            host.keep(&record).await;
        }
        host.lose_database();
        host.start(&[]).await;
        host.empty_the_store();
        let unclaimed = host.start(&[]).await.unclaimed();
        assert_eq!((unclaimed[0].name.as_str(), unclaimed[0].subject.is_some()), ("first", has_entry));

        let keeper = host.start(std::slice::from_ref(&record)).await;
        assert_eq!((host.memory("first").as_str(), keeper.unclaimed().len()), ("first", 0));
        assert!(host.store.image(&record.image_id).exists());
    }
}

#[tokio::test]
async fn files_of_a_pause_that_was_cut_off_are_not_taken_for_a_users() {
    let host = Host::new();
    host.start(&[running()]).await.announce("first").await.unwrap();
    host.pause("first", "1");
    assert!(host.start(&[running()]).await.unclaimed().is_empty());
}
