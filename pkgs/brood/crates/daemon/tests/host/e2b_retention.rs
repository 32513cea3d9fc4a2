//! How long a paused sandbox is kept. The machine's own tests let that time pass.

use crate::support::{Client, Host};
use serde_json::{Value, json};
use std::time::SystemTime;

const HOUR: u64 = 3600;

/// Returns the retention in hours, and in how many hours the sandbox will be removed.
fn hours(client: &Client, id: &str) -> (Option<u64>, Option<u64>) {
    let shown: Value = client.get(&format!("/sandboxes/{id}"));
    let from_now = |date| humantime::parse_rfc3339(date).unwrap().duration_since(SystemTime::now()).unwrap();
    let left = shown["expiresAt"].as_str().map(|date| from_now(date).as_secs().div_ceil(HOUR));
    (shown["pausedRetentionSeconds"].as_u64().map(|seconds| seconds / HOUR), left)
}

#[test]
fn a_retention_runs_only_while_it_is_paused_and_outlasts_the_daemon() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let create = |seconds: u64| {
        tenant.send("POST /sandboxes", json!({ "templateID": "base", "pausedRetentionSeconds": seconds }))
    };
    assert_eq!([HOUR - 1, u64::MAX].map(|seconds| create(seconds).status), [400; 2]);
    let made: Value = create(2 * HOUR).json();
    let id = made["sandboxID"].as_str().unwrap();
    assert_eq!(hours(&tenant, id), (Some(2), None));

    let set = |seconds: Option<u64>| {
        let request = json!({ "pausedRetentionSeconds": seconds });
        tenant.send(&format!("PUT /sandboxes/{id}/paused-retention"), request).succeeds();
    };
    let expires_at = host.inspect(id).expires_at;
    set(Some(3 * HOUR));
    host.crash();
    host.start();
    assert_eq!(host.inspect(id).expires_at, expires_at);
    tenant.pause(id).succeeds();
    assert_eq!(hours(&tenant, id), (Some(3), Some(3)));

    set(Some(5 * HOUR));
    host.reboot();
    assert_eq!(hours(&tenant, id), (Some(5), Some(5)));
    set(None);
    assert_eq!(hours(&tenant, id), (None, None));
}

#[test]
fn an_old_copy_of_the_database_does_not_bring_a_retention_back() {
    let host = Host::new();
    let tenant = host.tenant("app");
    let id = tenant.create("base");
    let set = |seconds: Option<u64>| {
        let request = json!({ "pausedRetentionSeconds": seconds });
        tenant.send(&format!("PUT /sandboxes/{id}/paused-retention"), request).succeeds();
    };
    set(Some(HOUR));
    tenant.pause(&id).succeeds();
    host.restart();
    assert_eq!(hours(&tenant, &id), (Some(1), Some(1)));
    std::fs::rename(host.path("state.db.at-exit"), host.path("old.db")).unwrap();

    set(None);
    host.stop();
    for name in host.names_in("state").iter().filter(|name| name.starts_with("state.db")) {
        std::fs::remove_file(host.path(&format!("state/{name}"))).unwrap();
    }
    std::fs::rename(host.path("old.db"), host.path("state/state.db")).unwrap();
    host.start();
    assert_eq!(hours(&tenant, &id), (None, None));
}
