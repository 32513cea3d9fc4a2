//! E2B's calls on volumes: whose token opens what, and which guest does the work.

use crate::support::{Answer, Client, Exchange, Host, mounts, until};
use brood_api::SandboxState;
use serde_json::{Value, json};

/// Creates the volume `data`, and returns a client that has only its token.
fn create(host: &Host, key: &Client) -> Client {
    let volume: Value = key.send("POST /volumes", json!({ "name": "data" })).json();
    host.stranger().with_header("authorization", &format!("Bearer {}", volume["token"].as_str().unwrap()))
}

fn begin_write(files: &Client, path: &str, content: &'static str) -> Exchange {
    files.begin_with_bytes(&format!("PUT /volumecontent/data/file?path={path}"), content)
}

fn write(files: &Client, path: &str, content: &'static str) -> Answer {
    begin_write(files, path, content).answer()
}

fn read(files: &Client, path: &str) -> Answer {
    files.ask(&format!("GET /volumecontent/data/file?path={path}"))
}

fn writer() -> Value {
    json!({ "template": "base", "volumes": mounts("data") })
}

#[track_caller]
fn assert_refused(answer: Answer, status: u16, text: &str) {
    assert!(answer.status == status && answer.text().contains(text), "{} {}", answer.status, answer.text());
}

#[test]
fn a_token_opens_one_volume_of_one_key_and_ends_with_either() {
    let host = Host::empty("");
    let ann = host.tenant("ann");
    let bob = host.tenant("bob.b");
    let anns = create(&host, &ann);
    assert_eq!(ann.get::<Value>("/volumes"), json!([{ "volumeID": "data", "name": "data" }]));
    assert_eq!(bob.get::<Value>("/volumes"), json!([]));
    for route in ["GET /volumes/data", "GET /volumes/data@ann", "DELETE /volumes/data@ann"] {
        assert_eq!(bob.ask(route).status, 404, "{route}");
    }
    let bobs = create(&host, &bob);
    ann.create_volume("other", 16).succeeds();
    assert_eq!(write(&anns, "a/../../file", "secret").json::<Value>()["path"], "/file");
    assert_eq!(read(&bobs, "file").status, 404);
    for (client, volume) in
        [(&bobs, "data@ann"), (&anns, "other"), (&ann, "data"), (&host.stranger(), "data")]
    {
        assert_refused(
            client.ask(&format!("GET /volumecontent/{volume}/file?path=file")),
            401,
            "token is wrong",
        );
    }
    assert_eq!(anns.ask("GET /volumes").status, 401);
    assert_eq!(write(&anns, "file&mode=65535", "").status, 400);

    host.crash();
    host.start();
    assert_eq!(read(&anns, "file").text(), "secret");
    ann.ask("DELETE /volumes/data").succeeds();
    let renewed = create(&host, &ann);
    assert_eq!(read(&anns, "file").status, 401);
    assert_eq!(read(&renewed, "file").status, 404);
    host.ask("DELETE /v1/keys/ann").succeeds();
    host.create_key(json!({ "name": "ann", "take_over": true }));
    assert_eq!(read(&renewed, "file").status, 401);
    for volume in host.volume_names() {
        host.ask(&format!("DELETE /v1/volumes/{volume}")).succeeds();
    }
}

#[test]
fn a_client_on_a_plain_address_is_never_left_to_send_files_to_its_default_domain() {
    let host = Host::empty("");
    let ann = host.tenant("ann");
    create(&host, &ann);
    let domain = |name| ann.with_header("host", name).get::<Value>("/volumes/data")["domain"].clone();
    assert_eq!(domain("api.brood.test"), "brood.test");
    assert_eq!(domain("127.0.0.1:7070"), "set-e2b-volume-api-url.invalid");
}

#[test]
fn a_volumes_own_vm_counts_in_the_quota_and_gives_way_to_a_sandbox() {
    let host = Host::new();
    let ann = host.tenant_with(json!({ "name": "ann", "quotas": { "vcpus": 1 } }));
    let files = create(&host, &ann);
    let other = ann.create("base");
    assert_refused(write(&files, "a", "one"), 429, "vCPUs");
    ann.remove(&other).succeeds();

    // The sandbox is asked for while the VM that both calls share is still starting.
    let mounting = host.machine.trap("Mount");
    let writes = [begin_write(&files, "a", "one"), begin_write(&files, "b", "two")];
    let vm = mounting.wait();
    assert!(!host.machine.policy_of(&vm).unwrap().enabled);
    ann.try_create(json!({ "template": "base" })).fails_with("vCPUs");
    let creating = ann.begin("POST /v1/sandboxes", writer());
    mounting.release();
    for write in writes {
        write.answer().succeeds();
    }
    let id = creating.answer().json::<brood_api::Sandbox>().id;
    assert!(!host.machine.has_worker(&vm));
    assert_eq!(ann.exec(&id, "cat /v/a /v/b; write /v/c three"), "one two");

    assert_eq!(read(&files, "c").text(), "three");
    write(&files, "d", "four").succeeds();
    assert_eq!(ann.exec(&id, "cat /v/d"), "four");
    assert_refused(ann.ask("DELETE /volumes/data"), 409, &id);
    host.machine.kill(&id);
    ann.await_state(&id, SandboxState::Ended);
    assert_eq!(read(&files, "d").text(), "four");
    // The check after the test sees that the VM ends once it is idle.
}

#[test]
fn beside_readers_or_a_paused_writer_a_volume_is_read_and_not_changed() {
    let host = Host::new();
    let ann = host.tenant("ann");
    let files = create(&host, &ann);
    let id = ann.create_with(writer()).id;
    ann.exec(&id, "write /v/a one; write /dev/shm/memory kept");
    ann.pause(&id).succeeds();
    assert_eq!(read(&files, "a").text(), "one");
    assert_refused(write(&files, "a", "two"), 409, "paused");
    ann.resume(&id).succeeds();
    assert_eq!(ann.exec(&id, "cat /v/a /dev/shm/memory"), "one kept");
    ann.remove(&id).succeeds();

    let mount = json!({ "volume": "data", "path": "/v", "read_only": true });
    let reader = ann.create_with(json!({ "template": "base", "volumes": [mount] })).id;
    assert_eq!(read(&files, "a").text(), "one");
    assert_refused(write(&files, "a", "two"), 409, &reader);
    ann.remove(&reader).succeeds();
    write(&files, "a", "two").succeeds();

    let waker = ann.create_with(json!({ "template": "base", "volumes": mounts("data"), "wake": true })).id;
    ann.pause(&waker).succeeds();
    assert_eq!(read(&files, "a").text(), "two");
    assert_eq!(ann.inspect(&waker).state, SandboxState::Paused);
    write(&files, "a", "three").succeeds();
    assert_eq!(ann.exec(&waker, "cat /v/a"), "three");
}

#[test]
fn a_call_that_never_ends_holds_up_no_sandbox() {
    let host = Host::new();
    let ann = host.tenant("ann");
    let files = create(&host, &ann);
    let download = files.begin("GET /volumecontent/data/file?path=endless", Value::Null).stream();
    assert_eq!(download.status, 200);
    let id = ann.create_with(writer()).id;
    until(|| host.machine.workers().len() == 1 + host.describe().blank_workers.len());
    assert!(host.machine.has_worker(&id));
}

#[test]
fn a_read_leaves_the_superblock_of_a_volume_with_no_sandbox_as_it_is() {
    let host = Host::empty("");
    let files = create(&host, &host.tenant("ann"));
    let superblock = || {
        let mut bytes = [0; 1024];
        let volume = std::fs::File::open(host.path("state/volumes/data@ann.ext4")).unwrap();
        std::os::unix::fs::FileExt::read_exact_at(&volume, &mut bytes, 1024).unwrap();
        bytes
    };
    let before = superblock();
    assert_eq!(read(&files, "a").status, 404);
    assert_eq!(superblock(), before);
    write(&files, "a", "one").succeeds();
    assert_ne!(superblock(), before);
}
