//! Building templates from Dockerfiles: the cache of steps, and builds that fail or lose their owner.

use crate::support::{Client, Host, pack, until};
use brood_api::{BuildEvent, Built, Collected, DiskItem, DiskKind, ErrorCode, Upload};
use serde_json::{Value, json};

/// A build of the template `app`, which must succeed.
struct Build {
    id: String,
    changed: bool,
    /// The instruction of each step that was not found in the cache.
    ran: Vec<String>,
    cached: usize,
}

fn build(client: &Client, dockerfile: Value) -> Build {
    let follower = client.with_header("accept", "application/x-ndjson");
    let mut events =
        follower.begin("POST /v1/templates", json!({ "name": "app", "dockerfile": dockerfile })).stream();
    let mut ran = Vec::new();
    let mut cached = 0;
    loop {
        match events.next_line() {
            BuildEvent::Step { cached: true, .. } => cached += 1,
            BuildEvent::Step { text, .. } => ran.push(text.split(' ').next().unwrap().to_owned()),
            BuildEvent::Built { built } => {
                return Build { id: built.template.id, changed: built.changed, ran, cached };
            }
            BuildEvent::Failed { error } => panic!("{error}"),
            _ => {}
        }
    }
}

#[test]
fn steps_are_cached_by_content_and_the_context_is_in_the_id() {
    let host = Host::empty("");
    // Each step runs in a VM of its own, so the host name tells whether it has run again.
    let text = "FROM scratch\nRUN write /before $HOSTNAME\nCOPY copied /\nRUN write /after $HOSTNAME";
    let build_with = |copied: &str, uncopied: &str, mtime, no_cache| {
        let context = pack(&[("copied", copied.as_bytes()), ("uncopied", uncopied.as_bytes())], mtime);
        let upload: Upload = host.send_bytes("POST /v1/uploads", context).json();
        build(&host, json!({ "text": text, "context": upload.image, "no_cache": no_cache }))
    };
    let first = build_with("1", "1", 100, false);
    assert_eq!(first.ran, ["RUN", "COPY", "RUN"]);
    assert!(first.changed);
    let before = host.run("app", "cat /before");
    let after = host.run("app", "cat /after");

    let again = build_with("1", "1", 100, false);
    assert_eq!((again.ran.len(), again.cached, again.changed), (0, 3, false));
    assert_eq!(again.id, first.id);
    let touched = build_with("1", "1", 1, false);
    assert_eq!((touched.ran.len(), touched.cached), (0, 3));

    let beside = build_with("1", "2", 1, false);
    assert!(beside.ran.is_empty() && beside.changed);
    assert!(beside.id != first.id && beside.id != touched.id);

    // Neither its size nor its time shows the change.
    let edited = build_with("2", "2", 1, false);
    assert_eq!(edited.ran, ["COPY", "RUN"]);
    assert_eq!(edited.cached, 1);
    assert_ne!(edited.id, beside.id);
    assert_eq!(host.run("app", "cat /before /copied"), format!("{before} 2"));
    assert_ne!(host.run("app", "cat /after"), after);

    assert_eq!(build_with("2", "2", 1, true).ran, first.ran);
    assert_ne!(host.run("app", "cat /before"), before);
}

#[test]
fn each_key_has_its_own_cache_which_a_collection_empties() {
    let host = Host::empty("");
    let steps = || {
        let items: Vec<DiskItem> = host.get("/v1/disk");
        Vec::from_iter(items.into_iter().filter(|item| item.kind == DiskKind::Step))
    };
    let ann = host.tenant("ann");
    let bob = host.tenant("bob");
    let dockerfile = json!({ "text": "FROM scratch\nRUN write /stamp $HOSTNAME" });
    assert_eq!([&ann, &ann, &bob].map(|client| build(client, dockerfile.clone()).ran.len()), [1, 0, 1]);
    let stamp = ann.run("app", "cat /stamp");
    assert_ne!(bob.run("app", "cat /stamp"), stamp);

    assert_eq!(Vec::from_iter(steps().iter().map(|step| step.bytes > 0)), [true, true]);
    let collected: Collected = host.send("POST /v1/gc", json!({})).json();
    assert_eq!(collected.removed.iter().filter(|item| item.kind == DiskKind::Step).count(), 2);
    assert!(steps().is_empty());
    assert_eq!(ann.run("app", "cat /stamp"), stamp);
}

#[test]
fn a_failing_step_is_named_and_the_old_template_serves_on() {
    let host = Host::empty("");
    let try_build =
        |text| host.send("POST /v1/templates", json!({ "name": "app", "dockerfile": { "text": text } }));
    let old: Built = try_build("FROM scratch\nENV VERSION=old").json();
    let failed = try_build("FROM scratch\nENV VERSION=new\n\nRUN echo last-words; exit 23");
    for part in ["line 4", "status 23", "last-words"] {
        assert_eq!(failed.fails_with(part).code, ErrorCode::StepFailed);
    }
    assert_eq!(host.template("app").id, old.template.id);
    assert_eq!(host.run("app", "echo $VERSION"), "old");
}

#[test]
fn a_build_with_no_client_ends_when_its_key_is_revoked() {
    let host = Host::empty("");
    let ann = host.tenant("ann");
    let boot = host.machine.trap("Boot");
    let build = ann
        .begin("POST /v1/templates", json!({ "dockerfile": { "text": "FROM scratch\nRUN await /never" } }));
    let builder = boot.wait();
    build.abandon();
    boot.release();
    until(|| host.machine.calls_to(&builder).contains(&"Boot".into()));
    assert!(host.machine.has_worker(&builder));

    host.ask("DELETE /v1/keys/ann").succeeds();
    until(|| !host.machine.has_worker(&builder));
    assert!(host.template_names().is_empty());
}
