//! Nothing that one key ran or brought reaches another.

use crate::support::{GeneratedKey, Host, Image};
use brood_api::{ApiKey, Built};
use serde_json::json;

#[test]
fn keys_share_no_root_disk_and_no_snapshot() {
    let host = Host::empty("");
    let ann = host.tenant("ann");
    let bob = host.tenant("bob");
    let image = Image::with_file("private");
    let options = json!({ "startup": { "command": ["sh", "-c", "write /password $HOSTNAME"] } });

    let built: Built = ann.upload_and_build("app", image.archive(), options.clone()).json();
    assert_eq!(built.template.image_id, image.id());
    bob.upload_and_build("app", image.archive_without_layer(), options.clone())
        .fails_with("cannot use the image");
    bob.upload_and_build("app", image.archive(), options.clone()).succeeds();
    assert_ne!(ann.run("app", "cat /password"), bob.run("app", "cat /password"));
    assert!(!ann.upload_and_build("app", image.archive(), options).json::<Built>().changed);
}

#[test]
fn a_new_key_gets_what_its_name_has_only_when_it_takes_that_over() {
    let host = Host::new();
    let first = host.tenant("ann");
    first.create_volume("data", 16).succeeds();
    first.run("base", "true");
    let rotated: ApiKey = host.ask("POST /v1/keys/ann/rotate").json();
    first.ask("GET /v1/sandboxes").fails_with("the API key is wrong");
    assert_eq!(host.stranger().with_key(&rotated.secret.unwrap()).volume_names(), ["data@ann"]);

    host.ask("DELETE /v1/keys/ann").succeeds();
    host.send("POST /v1/keys", json!({ "name": "ann" })).fails_with("has left the volume data@ann");
    let successor = host.tenant_with(json!({ "name": "ann", "take_over": true }));
    assert_eq!(successor.list_all().len(), 1);
    successor.ask("DELETE /v1/volumes/data").succeeds();
    host.ask("DELETE /v1/keys/ann").succeeds();
    assert!(host.tenant("ann").list_all().is_empty());
}

#[test]
fn a_declared_key_rotates_by_its_hash_and_takes_over_only_when_told() {
    let host = Host::empty("");
    host.tenant("team").create_volume("data", 16).succeeds();
    host.ask("DELETE /v1/keys/team").succeeds();
    let [first, second] = [(); 2].map(|()| GeneratedKey::new());

    host.restart_with(&first.declared_as("team"));
    host.stranger().with_key(&first.secret).ask("GET /v1/volumes").fails_with("the API key is wrong");
    assert!(host.describe().config_errors[0].contains("set take_over"));
    host.reload(&format!("{}take_over = true", first.declared_as("team")));
    host.reload(&second.declared_as("team"));
    assert_eq!(host.stranger().with_key(&second.secret).volume_names(), ["data@team"]);
    assert!(host.describe().config_errors.is_empty());
}

#[test]
fn a_stored_key_that_was_hidden_does_not_get_the_declared_ones_things() {
    let host = Host::empty("");
    let stored = host.tenant("both");
    let declared = GeneratedKey::new();
    host.restart_with(&declared.declared_as("both"));
    host.stranger().with_key(&declared.secret).create_volume("data", 16).succeeds();
    host.reload("");
    stored.ask("GET /v1/volumes").fails_with("the API key is wrong");
    host.ask("DELETE /v1/volumes/data@both").succeeds();
    host.restart();
    assert!(stored.volume_names().is_empty());
}
