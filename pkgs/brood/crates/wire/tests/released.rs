//! The worker's and the agent's protocols as the first release spoke them. Running and paused sandboxes still do.
//!
//! `released.txt` has a line for each variant: its type, its bytes and what they mean. Released lines never change.

use brood_wire::agent::{FromAgent, ToAgent};
use brood_wire::command::{End, Event, Input, Obstacle, Stream};
use brood_wire::task::Task;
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
