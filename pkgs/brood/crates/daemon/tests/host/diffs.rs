//! Saves that write only what has changed, over memory that they share.

use crate::support::{Host, Image, until};
use brood_api::Sandbox;
use serde_json::json;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Returns a sandbox of the template `own`, with a file in its memory.
fn at_work(host: &Host) -> String {
    host.build("own", json!({ "memory_mib": 96 }));
    let id = host.create("own");
    host.exec(&id, "write /dev/shm/file first");
    id
}

fn pause(host: &Host, id: &str) -> PathBuf {
    host.pause(id).succeeds();
    saved_folder(host, id)
}

fn saved_folder(host: &Host, id: &str) -> PathBuf {
    let folders = || Vec::from_iter(host.names_in("state/saved").into_iter().filter(|it| it.starts_with(id)));
    until(|| folders().len() == 1);
    host.path("state/saved").join(&folders()[0])
}

fn inode(path: &Path) -> u64 {
    fs::metadata(path).unwrap().ino()
}

#[test]
fn a_pause_links_its_templates_memory_and_outlasts_that_template() {
    let host = Host::new();
    let id = at_work(&host);
    let base = inode(&host.snapshot_of("own").join("memory"));
    let folder = pause(&host, &id);
    assert_eq!(inode(&folder.join("memory.base")), base);
    assert_eq!(fs::metadata(folder.join("memory.diff-0")).unwrap().len(), 4096);
    // The first release would take this file for all of the memory.
    assert!(!folder.join("memory").exists());

    host.send("DELETE /v1/templates/own", json!(null)).succeeds();
    host.reboot();
    host.resume(&id).succeeds();
    assert_eq!(host.exec(&id, "cat /dev/shm/file"), "first");
}

#[test]
fn a_running_sandbox_keeps_its_base_through_the_templates_removal_and_a_restart() {
    let host = Host::new();
    let id = at_work(&host);
    let snapshot = host.snapshot_of("own");
    let base = inode(&snapshot.join("memory"));
    host.send("DELETE /v1/templates/own", json!(null)).succeeds();
    until(|| !snapshot.exists());
    host.restart();
    assert_eq!(inode(&pause(&host, &id).join("memory.base")), base);
}

#[test]
fn a_sandbox_that_has_lost_its_pins_is_saved_whole() {
    let host = Host::new();
    let id = at_work(&host);
    host.fork(&id).succeeds();
    for pin in host.names_in("state/pins").iter().filter(|pin| pin.starts_with(&id)) {
        fs::remove_file(host.path("state/pins").join(pin)).unwrap();
    }
    assert!(pause(&host, &id).join("memory").exists());
    host.resume(&id).succeeds();
    assert_eq!(host.exec(&id, "cat /dev/shm/file"), "first");
}

#[test]
fn a_child_shares_its_parents_diff_and_outlasts_the_parent() {
    let host = Host::new();
    let parent = at_work(&host);
    let child = host.fork(&parent).json::<Vec<Sandbox>>().remove(0).id;
    let diff = inode(&pause(&host, &parent).join("memory.diff-0"));
    host.remove(&parent).succeeds();
    assert_eq!(inode(&pause(&host, &child).join("memory.diff-0")), diff);
    host.resume(&child).succeeds();
    assert_eq!(host.exec(&child, "cat /dev/shm/file"), "first");
}

#[test]
fn a_template_for_all_keys_holds_nothing_of_its_originals_earlier_saves() {
    let host = Host::new();
    let id = at_work(&host);
    host.save(&id, "early").succeeds();
    assert!(saved_folder(&host, &id).join("memory.base").exists());
    host.send("DELETE /v1/templates/early", json!(null)).succeeds();

    // It spans several pages, so the diff that has it is still needed after it is wiped.
    host.exec(&id, &format!("write /dev/shm/a secret; write /dev/shm/z {}", "z".repeat(20_000)));
    host.fork(&id).succeeds();
    host.exec(&id, "write /dev/shm/a wiped!");
    host.save(&id, "late").succeeds();
    let folder = saved_folder(&host, &id);
    assert!(folder.join("memory").exists() && !folder.join("memory.diff-0").exists());
    assert_eq!(host.run("late", "cat /dev/shm/a /dev/shm/file"), "wiped! first");
}

#[test]
fn a_keys_own_snapshot_is_the_base_of_no_template_for_others() {
    let host = Host::new();
    let ann = host.tenant("ann");
    ann.upload_and_build("own", Image::with_file("own").archive(), json!({})).succeeds();
    host.tenant("bob");
    for (name, may_share) in [("copy@ann", true), ("copy@bob", false), ("copy", false)] {
        let id = ann.create("own");
        host.save(&id, name).succeeds();
        assert_eq!(saved_folder(&host, &id).join("memory.base").exists(), may_share, "{name}");
    }
}

#[test]
fn a_drain_writes_the_memory_whole() {
    let host = Host::new();
    let id = at_work(&host);
    host.fork(&id).succeeds();
    host.drain();
    let folder = saved_folder(&host, &id);
    assert!(folder.join("memory").exists() && !folder.join("memory.map").exists());
    host.end_drain();
    assert_eq!(host.exec(&id, "cat /dev/shm/file"), "first");
}

#[test]
fn a_damaged_diff_is_named_and_the_disk_still_boots() {
    let host = Host::new();
    let id = at_work(&host);
    host.exec(&id, "write /file kept");
    fs::remove_file(pause(&host, &id).join("memory.diff-0")).unwrap();
    host.resume(&id).fails_with("its memory has 0 diffs, not 1");
    host.resume_with(&id, json!({ "boot": true })).succeeds();
    assert_eq!(host.exec(&id, "cat /file"), "kept");
}
