//! Building templates, and mending their files.

use crate::support::{Host, until, until_some};
use brood_api::{Built, Completed, Source};
use serde_json::json;
use std::fs::File;
use std::path::Path;

fn truncate(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(2048).unwrap();
}

fn largest_policy() -> serde_json::Value {
    let domain = vec!["x".repeat(61); 4].join(".");
    let names: Vec<_> = (0..256).map(|number| format!("{number}.{domain}")).collect();
    json!({ "allow": names, "deny": names })
}

fn source_of(host: &Host, request: serde_json::Value) -> Source {
    host.create_with(request).source
}

#[test]
fn a_truncated_root_disk_fails_its_own_pool_only_until_it_is_built_again() {
    let host = Host::new();
    host.fill_pool("base", json!({ "hot": 1 }));
    truncate(&host.root_disk_of(&host.build_own_image("other").template));
    let modified = || host.snapshot_of("other").join("state").metadata().unwrap().modified().unwrap();
    let first_made = modified();

    host.try_run("other", "true").fails_with("root disk is unusable: it is truncated");
    host.set_pool("other", json!({ "hot": 1 })).succeeds();
    assert!(until_some(|| host.pool("other").last_error).contains("truncated"));
    host.run("base", "true");
    host.full_pool("base");

    assert!(host.build_own_image("other").changed);
    assert!(modified() > first_made);
    assert_eq!(host.full_pool("other").last_error, None);
}

/// In JSON, a control character takes six bytes. A label has the template's variables twice.
#[test]
fn the_largest_template_leaves_room_for_the_largest_sandbox_and_a_larger_one_is_refused() {
    let host = Host::new();
    let env_of = |name: &str, kib: usize| json!({ name: "\u{1}".repeat((kib << 10) - 16) });
    host.try_build("large", json!({ "env": env_of("INHERITED", 65) })).fails_with("786432 bytes of JSON");
    host.build("large", json!({ "env": env_of("INHERITED", 63) }));

    let id = host.create_with(json!({ "template": "large", "env": env_of("OWN", 128) })).id;
    host.set_network(&id, largest_policy()).succeeds();
    host.restart();
    assert_eq!(host.exec(&id, "echo adopted"), "adopted");
}

/// The release stored templates of any size.
#[test]
fn a_policy_that_does_not_fit_beside_a_huge_stored_template_is_refused_and_the_sandbox_runs_on() {
    let host = Host::new();
    host.build("huge", json!({}));
    host.stop();
    let database = rusqlite::Connection::open(host.path("state/state.db")).unwrap();
    let enlarge =
        "UPDATE templates SET spec = json_set(spec, '$.config.Cmd', json_array(?1)) WHERE name = 'huge'";
    assert_eq!(database.execute(enlarge, ["x".repeat(2000 << 10)]), Ok(1));
    database.close().unwrap();
    host.start();

    let id = host.create("huge");
    host.set_network(&id, largest_policy()).fails_with("over the limit");
    assert_eq!(host.exec(&id, "echo alive"), "alive");
    assert!(host.inspect(&id).network.allow.is_empty());
    host.try_create(json!({ "template": "huge", "network": largest_policy() })).fails_with("over the limit");
}

#[test]
fn a_truncated_snapshot_is_named_and_rebuilt() {
    let host = Host::new();
    let folder = host.snapshot_of("base");
    let await_snapshot = || {
        until(|| host.template("base").snapshot);
        // The snapshot shows just before its making is over, and a build waits for that.
        assert!(!host.try_build("base", json!({})).json::<Built>().changed);
    };
    let base = json!({ "template": "base" });
    for file in ["state", "memory", "disk"] {
        truncate(&folder.join(file));
        let refusal = host.try_create(json!({ "template": "base", "source": "restore" }));
        for part in ["snapshot is unusable", "truncated", file] {
            refusal.fails_with(part);
        }
        assert!(!folder.exists() && host.path("state/damaged").join(file).exists());
        assert_eq!(source_of(&host, base.clone()), Source::Cold);
        await_snapshot();

        // With no rung named, the next one down serves.
        truncate(&folder.join(file));
        let served: Completed = host.try_run("base", "echo served").json();
        assert_eq!(served.stdout, "served\n");
        assert_eq!(served.sandbox.source, Source::Cold);
        assert!(served.sandbox.warning.unwrap().contains("truncated"));
        await_snapshot();
        assert_eq!(source_of(&host, base.clone()), Source::Restore);
    }
}

#[test]
fn another_size_boots_cold_once_and_is_then_restored_even_after_a_restart() {
    let host = Host::new();
    let resized = json!({ "template": "base", "vcpus": 2, "memory_mib": 128 });
    assert_eq!(source_of(&host, resized.clone()), Source::Cold);
    until(|| host.template("base").sizes.iter().any(|size| size.snapshot));
    host.restart();
    let second = host.create_with(resized);
    assert_eq!((second.source, second.vcpus, second.memory_mib), (Source::Restore, 2, 128));
    host.try_create(json!({ "template": "base", "memory_mib": 1 })).fails_with("must be 64 to");
}

#[test]
fn rehearsals_are_bounded_and_part_of_a_templates_identity_and_reach_no_sandbox() {
    let host = Host::empty("");
    let build = |rehearse| host.try_build("web", json!({ "rehearse": rehearse }));
    let plain = build(json!([])).json::<Built>().template;
    let commands = json!([["sh", "-c", "write /mark left"], ["missing"], ["sh", "-c", "panic"]]);
    let rehearsed = build(commands.clone()).json::<Built>().template;
    assert_ne!(rehearsed.id, plain.id);
    host.restart();
    assert_eq!(json!(host.template("web").rehearse), commands);
    host.fill_pool("web", json!({ "hot": 1 }));
    let search = host.begin_run(json!({ "template": "web" }), "cat /mark").answer().json::<Completed>();
    assert_eq!((search.sandbox.source, search.exit.code), (Source::Hot, 1));

    build(json!(vec![["true"]; 9])).fails_with("at most 8 commands");
    build(json!([[]])).fails_with("none may be empty");
    build(json!([["x".repeat(16 << 10)]])).fails_with("over the limit of 16384 bytes");
}

#[test]
fn a_saved_template_gets_a_working_set_beside_its_files_which_a_waiting_member_maps() {
    let host = Host::new();
    let original = host.create("base");
    host.send(&format!("POST /v1/sandboxes/{original}/save"), json!({ "name": "saved" })).succeeds();
    let folder = format!("state/saved/{}", host.names_in("state/saved").first().unwrap());
    let files = host.names_in(&folder);
    host.create("saved");
    until(|| host.names_in("state/working-sets") == host.names_in("state/saved"));
    assert_eq!(host.names_in(&folder), files);

    let member = host.fill_pool("saved", json!({ "hot": 1 })).members[0].id.clone();
    until(|| host.machine.calls_to(&member).contains(&"MapAhead".into()));
    assert!(host.machine.calls_to(&member).contains(&"UseWorkingSet".into()));
    host.send("DELETE /v1/templates/saved", json!(null)).succeeds();
    until(|| host.names_in("state/working-sets").is_empty());
}

#[test]
fn the_old_version_serves_until_a_sandbox_of_the_new_one_has_passed() {
    let host = Host::empty("");
    let build = |version: &str, start: &str, ready: &str, timeout_ms: u64| {
        let startup =
            json!({ "command": ["sh", "-c", start], "ready": ["sh", "-c", ready], "timeout_ms": timeout_ms });
        host.try_build("web", json!({ "env": { "V": version }, "startup": startup }))
    };
    let serve = "write /page $V; await /never";
    let fetch = "cat /page";
    let old = build("1", serve, fetch, 600_000).json::<Built>().template.id;
    host.fill_pool("web", json!({ "hot": 1 }));
    let members = host.member_ids("web");

    let failed = build("2", "echo no database; exit 3", fetch, 600_000);
    failed.fails_with("start command ended with status 3");
    failed.fails_with("no database");
    let never_ready = build("2", "true", "echo refused; exit 1", 3000);
    never_ready.fails_with("not ready within 3s");
    never_ready.fails_with("refused");
    // It is ready only in the guest that it started in.
    build("2", "write /name $HOSTNAME", "require /name $HOSTNAME", 600_000)
        .fails_with("a sandbox restored from it failed");

    assert_eq!(host.template("web").id, old);
    assert_eq!(host.member_ids("web"), members);
    assert_eq!(host.run_with(json!({ "template": "web", "source": "hot" }), fetch), "1");
    build("2", serve, fetch, 600_000).succeeds();
    assert_eq!(host.run("web", fetch), "2");
}
