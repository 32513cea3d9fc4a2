//! The messages with which `filesystem.Filesystem` watches a folder.

use super::filesystem::Entry;
use serde::{Deserialize, Serialize};

/// The request also has `allowNetworkMounts`. brood watches a folder on any file system, so that changes nothing.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Watch {
    pub path: String,
    pub recursive: bool,
    pub include_entry: bool,
}

/// One message of a watch's stream.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum WatchEvent {
    Start {},
    Filesystem(Change),
    Keepalive {},
}

#[derive(Serialize)]
pub struct Change {
    /// The name is relative to the watched folder.
    pub name: String,
    #[serde(rename = "type")]
    pub kind: ChangeKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<Box<Entry>>,
}

#[derive(Serialize)]
pub enum ChangeKind {
    #[serde(rename = "EVENT_TYPE_CREATE")]
    Create,
    #[serde(rename = "EVENT_TYPE_WRITE")]
    Write,
    #[serde(rename = "EVENT_TYPE_CHMOD")]
    Chmod,
    #[serde(rename = "EVENT_TYPE_RENAME")]
    Rename,
    #[serde(rename = "EVENT_TYPE_REMOVE")]
    Remove,
}

/// The answer that makes a watcher, and the request that polls or removes it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "struct Named")]
pub struct NamedWatcher {
    pub watcher_id: String,
}

#[derive(Serialize)]
pub struct PolledChanges {
    pub events: Vec<Change>,
}

#[test]
fn a_change_is_the_same_in_a_stream_and_in_a_poll() {
    use serde_json::json;

    let change = || Change { name: "a/b".into(), kind: ChangeKind::Chmod, entry: None };
    let expected = json!({"name": "a/b", "type": "EVENT_TYPE_CHMOD"});
    let stream = [WatchEvent::Start {}, WatchEvent::Filesystem(change()), WatchEvent::Keepalive {}];
    assert_eq!(json!(stream), json!([{"start": {}}, {"filesystem": expected}, {"keepalive": {}}]));
    assert_eq!(json!(PolledChanges { events: vec![change()] }), json!({"events": [expected]}));
    assert_eq!(json!(NamedWatcher { watcher_id: "w".into() }), json!({"watcherId": "w"}));
}
