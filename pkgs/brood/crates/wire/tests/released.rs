//! The worker's and the agent's protocols as the first release spoke them. Running and paused sandboxes still do.
//!
//! `released.txt` has a line for each variant: its type, its bytes and what they mean. Released lines never change.

use brood_wire::agent::{FromAgent, ToAgent};
use brood_wire::command::{End, Event, Input, Obstacle, Stream};
use brood_wire::net::Request;
use brood_wire::task::{FileChange, FileEvent, FileInfo, FileKind, Task};
use brood_wire::worker::{Call, FromWorker, Refusal, Reply, ToWorker};
use serde::{Serialize, de::DeserializeOwned};
use std::fmt::Debug;

fn check<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8], meaning: &str) {
    let message: T = postcard::from_bytes(bytes).expect(meaning);
    assert_eq!(format!("{message:?}"), meaning);
    assert_eq!(postcard::to_stdvec(&message).unwrap(), bytes, "{meaning}");
}

#[test]
fn each_released_message_keeps_its_bytes_and_its_meaning() {
    for line in include_str!("released.txt").lines() {
        let [kind, hex, meaning] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let bytes: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect();
        let check = match kind {
            "ToWorker" => check::<ToWorker>,
            "Call" => check::<Call>,
            "FromWorker" => check::<FromWorker>,
            "Reply" => check::<Reply>,
            "Refusal" => check::<Refusal>,
            "ToAgent" => check::<ToAgent>,
            "FromAgent" => check::<FromAgent>,
            "Input" => check::<Input>,
            "Event" => check::<Event>,
            "End" => check::<End>,
            "Obstacle" => check::<Obstacle>,
            "Stream" => check::<Stream>,
            "Task" => check::<Task>,
            _ => panic!("{line}"),
        };
        check(&bytes, meaning);
    }
}

#[test]
fn the_records_of_file_tasks_keep_their_bytes() {
    check::<FileInfo>(
        b"\x01a\x02\x03\xa4\x03\x04\x05\x01\x01\x01b",
        r#"FileInfo { name: "a", kind: Symlink, size: 3, mode: 420, uid: 4, gid: 5, modified_ms: -1, target: Some("b") }"#,
    );
    check::<FileEvent>(b"\x01\x01/", r#"FileEvent { kind: Created, path: "/" }"#);
    for (byte, kind) in (0..).zip(["File", "Directory", "Symlink", "Other"]) {
        check::<FileKind>(&[byte], kind);
    }
    let changes = ["Watching", "Created", "Written", "Attributes", "Moved", "Removed", "Overflow"];
    for (byte, change) in (0..).zip(changes) {
        check::<FileChange>(&[byte], change);
    }
}

#[test]
fn a_network_policy_keeps_its_bytes() {
    check::<Request>(
        b"\x01\x01w\x01\x01\x01a\x00\x01\x05\x00",
        r#"SetPolicy { id: "w", network: Network { enabled: true, allow: ["a"], deny: [], mbit_per_second: Some(5), connections: None } }"#,
    );
}
