//! Backups, exports, and a database that is lost or out of date.

use crate::support::{GeneratedKey, Host, mounts, until};
use brood_api::limits::MAX_KEYS;
use brood_api::{ApiKey, Check, Checkpoint, Sandbox, SandboxState, Unclaimed};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

fn back_up(host: &Host) -> Vec<u8> {
    let backup = host.ask("GET /v1/host/backup");
    backup.succeeds();
    backup.body
}

/// Restarts the daemon, and meanwhile replaces the database in the folder `to` with the one in `from`.
fn move_database(host: &Host, from: &str, to: &str) {
    host.stop();
    move_database_files(host, from, to);
    host.start();
}

fn move_database_files(host: &Host, from: &str, to: &str) {
    fs::create_dir_all(host.path(to)).unwrap();
    let database_in = |folder| host.names_in(folder).into_iter().filter(|name| name.starts_with("state.db"));
    for name in database_in(to) {
        fs::remove_file(host.path(to).join(name)).unwrap();
    }
    for name in database_in(from) {
        fs::rename(host.path(from).join(&name), host.path(to).join(&name)).unwrap();
    }
}

/// Returns the name of each unclaimed thing, by its subject.
fn unclaimed(host: &Host) -> BTreeMap<String, String> {
    let all: Vec<Unclaimed> = host.get("/v1/unclaimed");
    all.into_iter().map(|thing| (thing.subject.unwrap(), thing.name)).collect()
}

#[test]
fn an_export_is_imported_when_its_template_and_its_sandbox_each_have_a_large_environment() {
    let host = Host::new();
    let value = "x".repeat(100 << 10);
    host.build("large", json!({ "env": { "INHERITED": value } }));
    let id = host.create_with(json!({ "template": "large", "env": { "OWN": value } })).id;
    host.pause(&id).succeeds();
    let export = host.ask(&format!("GET /v1/sandboxes/{id}/export"));
    export.succeeds();

    let other = Host::empty("");
    let imported: Sandbox = other.send_bytes("POST /v1/imports", export.body).json();
    other.resume(&imported.id).succeeds();
    assert_eq!(other.exec(&imported.id, "echo $INHERITED $OWN"), format!("{value} {value}"));
}

#[test]
fn a_backup_of_a_serving_host_restores_onto_an_empty_one() {
    let host = Host::new();
    let secret = host.create_key(json!({ "name": "ann", "quotas": { "sandboxes": 7 } }));
    let ann = host.stranger().with_key(&secret);
    let [paused, busy] = ["held", "busy"].map(|volume| {
        ann.create_volume(volume, 16).succeeds();
        ann.create_with(json!({ "template": "base", "volumes": mounts(volume) })).id
    });
    host.exec(&paused, "write /file paused; write /v/file paused; write /dev/shm/file paused");
    host.pause(&paused).succeeds();
    host.exec(&busy, "write /v/file synced; sync");
    let source = ann.create("base");
    host.exec(&source, "write /dev/shm/file saved");
    ann.save(&source, "golden").succeeds();

    let backup = back_up(&host);
    assert_eq!(host.exec(&busy, "write /v/file later; sync; echo served"), "served");
    host.send_bytes("POST /v1/host/restore", backup.clone()).fails_with("has another volume busy@ann");

    let other = Host::empty("");
    other.send_bytes("POST /v1/host/restore", backup[..backup.len() - 100].to_vec()).fails_with("cut short");
    for kind in ["keys", "volumes", "templates", "sandboxes"] {
        assert_eq!(other.get::<Value>(&format!("/v1/{kind}")), json!([]), "{kind}");
    }
    let contents = json!({
        "keys": ["ann"],
        "volumes": ["busy@ann", "held@ann"],
        "templates": ["base", "golden@ann"],
        "sandboxes": [paused],
    });
    for _ in 0..2 {
        assert_eq!(other.send_bytes("POST /v1/host/restore", backup.clone()).json::<Value>(), contents);
    }
    assert_eq!(other.get::<Vec<ApiKey>>("/v1/keys")[0].quotas.sandboxes, 7);
    let ann = other.stranger().with_key(&secret);
    ann.resume(&paused).succeeds();
    assert_eq!(other.exec(&paused, "cat /file /v/file /dev/shm/file"), "paused paused paused");
    let sandbox = json!({ "template": "golden", "volumes": mounts("busy") });
    assert_eq!(ann.run_with(sandbox, "cat /dev/shm/file /v/file"), "saved synced");
}

#[test]
fn a_restore_that_would_pass_the_limit_on_keys_adds_none() {
    let host = Host::empty("");
    host.tenant("ann");
    host.tenant("bob");
    let backup = back_up(&host);

    let declared = (1..MAX_KEYS).map(|number| GeneratedKey::new().declared_as(&format!("key-{number}")));
    let other = Host::empty(&declared.collect::<String>());
    other.send_bytes("POST /v1/host/restore", backup).fails_with("would have 10001 keys");
    assert_eq!(other.get::<Vec<ApiKey>>("/v1/keys").len(), MAX_KEYS - 1);
}

#[test]
fn a_restore_gives_its_declared_key_nothing_of_another_key_of_that_name() {
    let backup = back_up(&Host::with(&GeneratedKey::new().declared_as("deploy")));

    let host = Host::empty("");
    host.tenant("deploy").create_volume("data", 16).succeeds();
    host.ask("DELETE /v1/keys/deploy").succeeds();
    host.send_bytes("POST /v1/host/restore", backup)
        .fails_with("key deploy would get the volume data@deploy");
    assert!(host.template_names().is_empty());
}

/// Returns a paused sandbox of the key `ann`, which has also been saved as the template `golden`.
fn store_precious_things(host: &Host) -> String {
    let id = host.tenant("ann").create("base");
    host.exec(&id, "write /dev/shm/file precious");
    host.save(&id, "golden").succeeds();
    host.pause(&id).succeeds();
    id
}

#[test]
fn a_lost_database_takes_nothing_with_it_and_can_be_put_back() {
    let host = Host::new();
    let id = store_precious_things(&host);

    move_database(&host, "state", "aside");
    let subjects = Vec::from_iter(unclaimed(&host).into_keys());
    assert_eq!(subjects, [&format!("sandbox {id}"), "template base", "template golden"]);
    until(|| host.names_in("state/saved").is_empty());
    host.send("POST /v1/keys", json!({ "name": "ann" })).fails_with("has left the unclaimed");
    assert!(host.ask("GET /v1/disk").text().contains("unclaimed"));
    let checks: Vec<Check> = host.ask("POST /v1/host/checks").json();
    assert!(checks.iter().any(|check| check.found.contains("does not know 3")), "{checks:?}");

    move_database(&host, "aside", "state");
    assert!(unclaimed(&host).is_empty());
    assert_eq!(host.inspect(&id).state, SandboxState::Paused);
    assert_eq!(host.run("golden", "cat /dev/shm/file"), "precious");
}

#[test]
fn what_a_lost_database_knew_can_be_recovered_or_removed() {
    let host = Host::new();
    let id = store_precious_things(&host);

    move_database(&host, "state", "aside");
    let mut names = unclaimed(&host);
    host.ask(&format!("DELETE /v1/unclaimed/{}", names.remove("template golden").unwrap())).succeeds();
    for name in names.values() {
        host.ask(&format!("POST /v1/unclaimed/{name}/recover")).succeeds();
    }
    host.restart();
    assert!(unclaimed(&host).is_empty());
    assert_eq!(host.template_names(), ["base"]);
    assert_eq!(host.inspect(&id).owner.unwrap(), "ann");
    host.resume(&id).succeeds();
    assert_eq!(host.exec(&id, "cat /dev/shm/file"), "precious");
    assert_eq!(host.run("base", "echo built"), "built");
}

fn sandbox_whose_template_is_gone(host: &Host) -> String {
    host.build("own", json!({}));
    let id = host.create("own");
    host.ask("DELETE /v1/templates/own").succeeds();
    id
}

/// Leaves a copy of the database in the folder `older`.
fn copy_database(host: &Host) {
    host.stop();
    fs::create_dir(host.path("older")).unwrap();
    for name in host.names_in("state").into_iter().filter(|name| name.starts_with("state.db")) {
        fs::copy(host.path("state").join(&name), host.path("older").join(&name)).unwrap();
    }
    host.start();
}

/// Cuts the power between the answer to a first checkpoint and its entry in `kept/`. The host starts again with the
/// database in the folder `older`, or with none. Returns the name that the entry would have had.
fn lose_database_just_after_a_checkpoint(host: &Host, id: &str) -> String {
    host.exec(id, "write /file precious");
    let name = format!("{id}-{}", host.checkpoint(id).json::<Checkpoint>().id);
    until(|| host.names_in("state/kept").contains(&name));
    host.stop();
    host.cut_power();
    for folder in ["state/kept", "state/saved"] {
        fs::remove_dir_all(host.path(folder).join(&name)).unwrap();
    }
    move_database_files(host, "state", "aside");
    fs::create_dir_all(host.path("older")).unwrap();
    move_database_files(host, "older", "state");
    host.start();
    name
}

fn assert_database_brings_the_checkpoint_back(host: &Host, id: &str) {
    move_database(host, "aside", "state");
    host.await_state(id, SandboxState::Paused);
    host.resume(id).succeeds();
    assert_eq!(host.exec(id, "cat /file"), "precious");
    host.restart();
    assert!(unclaimed(host).is_empty());
}

#[test]
fn a_checkpoint_that_has_no_entry_yet_outlives_the_database() {
    let host = Host::empty("");
    let id = sandbox_whose_template_is_gone(&host);
    lose_database_just_after_a_checkpoint(&host, &id);
    host.restart();
    until(|| host.names_in("state/images").is_empty());
    assert_database_brings_the_checkpoint_back(&host, &id);
}

#[test]
fn a_checkpoint_that_has_no_entry_yet_outlives_an_older_database_and_its_template() {
    let host = Host::empty("");
    host.build("own", json!({}));
    copy_database(&host);
    let id = host.create("own");
    lose_database_just_after_a_checkpoint(&host, &id);
    host.ask("DELETE /v1/templates/own").succeeds();
    host.restart();
    assert_database_brings_the_checkpoint_back(&host, &id);
}

#[test]
fn a_checkpoint_whose_entry_was_cut_short_outlives_a_database_with_an_unreadable_row() {
    let host = Host::new();
    host.pause(&host.create("base")).succeeds();
    copy_database(&host);
    let older = rusqlite::Connection::open(host.path("older/state.db")).unwrap();
    assert_eq!(older.execute("UPDATE sandboxes SET record = '?'", []).unwrap(), 1);
    drop(older);

    let id = host.create("base");
    host.exec(&id, "write /file precious");
    let name = format!("{id}-{}", host.checkpoint(&id).json::<Checkpoint>().id);
    until(|| host.names_in("state/kept").contains(&name));
    host.stop();
    host.cut_power();
    fs::remove_dir_all(host.path("state/kept").join(&name)).unwrap();
    move_database_files(&host, "state", "aside");
    move_database_files(&host, "older", "state");
    host.start();
    assert_database_brings_the_checkpoint_back(&host, &id);
}

#[test]
fn checkpoints_stay_while_their_sandbox_has_an_unclaimed_entry_with_no_record() {
    let host = Host::empty("");
    let id = sandbox_whose_template_is_gone(&host);
    let earlier = format!("{id}-{}", host.checkpoint(&id).json::<Checkpoint>().id);
    until(|| host.names_in("state/kept").contains(&earlier));
    host.stop();
    // A pause has written its files, and the power has failed before their entry.
    let later = host.path(&format!("state/saved/{id}-later"));
    let files = host.path("state/saved").join(&earlier);
    assert!(Command::new("cp").arg("-a").arg(files).arg(later).status().unwrap().success());
    host.cut_power();
    move_database_files(&host, "state", "aside");
    host.start();

    host.ask(&format!("DELETE /v1/unclaimed/{earlier}")).succeeds();
    assert_eq!(host.names_in("state/checkpoints"), [id].into());
    assert_eq!(host.names_in("state/images").len(), 1);
    for thing in host.get::<Vec<Unclaimed>>("/v1/unclaimed") {
        host.ask(&format!("DELETE /v1/unclaimed/{}", thing.name)).succeeds();
    }
    until(|| host.names_in("state/images").is_empty());
}

#[test]
fn removing_an_unclaimed_checkpoint_frees_its_files() {
    let host = Host::empty("");
    let id = sandbox_whose_template_is_gone(&host);
    let name = lose_database_just_after_a_checkpoint(&host, &id);
    let things: Vec<Unclaimed> = host.get("/v1/unclaimed");
    assert!(things.iter().any(|thing| thing.name == name), "{things:?}");
    for thing in things {
        host.ask(&format!("DELETE /v1/unclaimed/{}", thing.name)).succeeds();
    }
    assert!(host.names_in("state/checkpoints").is_empty());
}

#[test]
fn checkpoints_go_with_the_last_unclaimed_thing_that_was_saved_from_their_sandbox() {
    let host = Host::new();
    let id = host.create("base");
    host.checkpoint(&id).succeeds();
    host.save(&id, "golden").succeeds();
    host.pause(&id).succeeds();
    move_database(&host, "state", "aside");

    let names = unclaimed(&host);
    for subject in [&format!("sandbox {id}"), "template golden", "template base"] {
        host.ask(&format!("DELETE /v1/unclaimed/{}", names[subject])).succeeds();
    }
    assert!(host.names_in("state/checkpoints").is_empty());
}

#[test]
fn checkpoints_stay_with_a_row_that_cannot_be_read() {
    let host = Host::new();
    let id = host.create("base");
    let checkpoint: Checkpoint = host.checkpoint(&id).json();
    host.pause(&id).succeeds();
    let restart_after = |change: &str| {
        host.stop();
        rusqlite::Connection::open(host.path("state/state.db")).unwrap().execute(change, []).unwrap();
        host.start();
    };
    fs::create_dir(host.path(&format!("state/kept/{id}-damaged"))).unwrap();
    restart_after("UPDATE sandboxes SET record = '?' || record");

    host.ask(&format!("DELETE /v1/unclaimed/{id}-damaged")).succeeds();
    restart_after("UPDATE sandboxes SET record = substr(record, 2)");
    assert_eq!(host.checkpoint_ids(&id), [checkpoint.id]);
}

#[test]
fn an_older_backup_does_not_displace_an_unclaimed_pause() {
    let host = Host::new();
    let id = host.create("base");
    host.pause(&id).succeeds();
    let older = back_up(&host);
    host.resume(&id).succeeds();
    host.exec(&id, "write /file later");
    host.pause(&id).succeeds();

    move_database(&host, "state", "aside");
    host.send_bytes("POST /v1/host/restore", older).fails_with("has another state of the sandbox");
    for name in unclaimed(&host).values() {
        host.ask(&format!("POST /v1/unclaimed/{name}/recover")).succeeds();
    }
    host.resume(&id).succeeds();
    assert_eq!(host.exec(&id, "cat /file"), "later");
}

#[test]
fn of_two_unclaimed_pauses_only_the_later_comes_back() {
    let host = Host::new();
    let id = host.create("base");
    host.pause(&id).succeeds();
    let older = back_up(&host);
    let earlier = host.names_in("state/kept").into_iter().find(|name| name.starts_with(&id)).unwrap();
    let entry = host.path("state/kept").join(&earlier);
    assert!(Command::new("cp").arg("-a").arg(&entry).arg(host.path("entry")).status().unwrap().success());
    host.resume(&id).succeeds();
    host.exec(&id, "write /file later");
    host.pause(&id).succeeds();
    // A crash between writing the later entry and dropping the earlier leaves both.
    until(|| !entry.exists());
    fs::rename(host.path("entry"), &entry).unwrap();

    move_database(&host, "state", "aside");
    host.send_bytes("POST /v1/host/restore", older).fails_with("has another state of the sandbox");
    host.ask(&format!("POST /v1/unclaimed/{earlier}/recover")).fails_with("is a later state");
    let mut entries = host.names_in("state/kept").into_iter();
    let later = entries.find(|name| name.starts_with(&id) && *name != earlier).unwrap();
    host.ask(&format!("POST /v1/unclaimed/{later}/recover")).succeeds();
    host.ask(&format!("DELETE /v1/unclaimed/{earlier}")).succeeds();
    let template = &unclaimed(&host)["template base"];
    host.ask(&format!("POST /v1/unclaimed/{template}/recover")).succeeds();
    host.resume(&id).succeeds();
    assert_eq!(host.exec(&id, "cat /file"), "later");
}

#[test]
fn an_older_backup_does_not_inherit_the_checkpoints_of_an_unclaimed_sandbox() {
    let host = Host::new();
    let id = host.create("base");
    host.exec(&id, "write /file older");
    host.pause(&id).succeeds();
    let older = back_up(&host);
    host.resume(&id).succeeds();
    host.exec(&id, "write /file later");
    host.checkpoint(&id).succeeds();
    host.pause(&id).succeeds();

    move_database(&host, "state", "aside");
    host.send_bytes("POST /v1/host/restore", older.clone()).fails_with("has another state of the sandbox");
    let later = &unclaimed(&host)[&format!("sandbox {id}")];
    host.ask(&format!("DELETE /v1/unclaimed/{later}")).succeeds();
    host.send_bytes("POST /v1/host/restore", older).succeeds();
    assert!(host.checkpoint_ids(&id).is_empty());
    host.resume(&id).succeeds();
    assert_eq!(host.exec(&id, "cat /file"), "older");
}

#[test]
fn a_stopped_daemons_database_is_one_file_and_an_old_copy_does_not_pause_what_has_been_resumed() {
    let host = Host::new();
    let id = store_precious_things(&host);
    host.restart();
    fs::create_dir(host.path("copy")).unwrap();
    fs::rename(host.path("state.db.at-exit"), host.path("copy/state.db")).unwrap();
    let copy = rusqlite::Connection::open(host.path("copy/state.db")).unwrap();
    assert_eq!(copy.query_row("SELECT id FROM sandboxes", [], |row| row.get(0)), Ok(id.clone()));
    copy.close().unwrap();

    host.resume(&id).succeeds();
    host.exec(&id, "write /dev/shm/file later");
    let is_marked = |entry: &String| {
        let record = fs::read_to_string(host.path(&format!("state/kept/{entry}/sandbox.json")));
        record.is_ok_and(|json| json.contains(r#""interrupted":true"#))
    };
    until(|| host.names_in("state/kept").iter().any(is_marked));
    move_database(&host, "copy", "state");
    assert_eq!(host.inspect(&id).state, SandboxState::Running);
    assert_eq!(host.exec(&id, "cat /dev/shm/file"), "later");
    host.pause(&id).succeeds();
}

#[test]
fn the_child_of_a_fork_outlives_a_crash_and_then_the_database() {
    let host = Host::empty("[templates.base]\nimage = '$IMAGE'");
    let parent = host.create("base");
    host.exec(&parent, "write /dev/shm/file precious");
    let child = host.fork(&parent).json::<Vec<brood_api::Sandbox>>().remove(0).id;

    // A daemon that dies just after the fork's commit leaves the child a row, but no lease file.
    host.stop();
    fs::remove_file(host.path(&format!("workers/{child}.lease"))).unwrap();
    host.start();
    assert_eq!(host.inspect(&child).state, SandboxState::Running);

    move_database(&host, "state", "aside");
    assert_eq!(host.exec(&child, "cat /dev/shm/file"), "precious");
}
