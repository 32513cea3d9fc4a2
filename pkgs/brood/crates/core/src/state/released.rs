//! What the first release stored, byte for byte, and that today's daemon still reads it whole.
//!
//! The files are in `released/`, and never change. A later release with a new format adds its own.

use crate::state::defaults::Defaults;
use crate::state::label::Label;
use crate::state::record::Record;
use brood_api::{EndCause, lenient};
use brood_wire::end::parse_end_record;
use brood_wire::frame::Decoder;
use brood_wire::worker::{FromWorker, Hello};
use serde_json::Value;

/// Asserts that whatever the release wrote is still there, so that it can read the record again after a rollback.
#[track_caller]
pub fn assert_has_all_of(written: &str, released: &[u8]) {
    fn has_all_of(written: &Value, released: &Value) -> bool {
        match (written, released) {
            (_, Value::Object(fields)) => {
                fields.iter().all(|(name, field)| has_all_of(&written[name], field))
            }
            (Value::Array(ours), Value::Array(items)) => {
                ours.len() == items.len() && ours.iter().zip(items).all(|(ours, item)| has_all_of(ours, item))
            }
            _ => written == released,
        }
    }
    let released: Value = serde_json::from_slice(released).unwrap();
    assert!(
        has_all_of(&serde_json::from_str(written).unwrap(), &released),
        "{written} lacks some of {released}"
    );
}

fn hello_in(greeting: &[u8]) -> Hello {
    let mut decoder = Decoder::default();
    decoder.push(greeting);
    let mut next = || FromWorker::decode(decoder.pop_body().unwrap().unwrap()).unwrap();
    assert!(matches!(next(), FromWorker::Version(2)));
    let FromWorker::Hello(hello) = next() else { panic!("it did not say hello") };
    hello
}

#[test]
fn a_workers_greeting_and_label() {
    for greeting in [
        &include_bytes!("../../released/greeting-lease")[..],
        include_bytes!("../../released/greeting-member"),
    ] {
        let hello = hello_in(greeting);
        assert_has_all_of(&Label::of(&hello).unwrap().encode(), hello.label.unwrap().as_bytes());
    }
}

#[test]
fn a_lease_file() {
    let released = include_bytes!("../../released/lease.json");
    let record = Record::decode(released).unwrap();
    assert_eq!(record.timeout_ms, Some(3_600_000));
    // Today's types know each field, and need not carry it along as an unknown one.
    assert_has_all_of(&serde_json::to_string(&record).unwrap(), released);
}

#[test]
fn a_paused_sandboxs_defaults() {
    let released = include_bytes!("../../released/defaults.json");
    let defaults: Defaults = lenient::from_slice(released).unwrap();
    assert_eq!(defaults.origin.network.deny, ["203.0.113.0/24"]);
    assert_has_all_of(&serde_json::to_string(&defaults).unwrap(), released);
}

#[test]
fn an_end_record() {
    let (cause, reason, _) = parse_end_record(include_bytes!("../../released/end-record")).unwrap();
    assert_eq!((cause.into(), reason.as_str()), (EndCause::TimedOut, "its timeout passed"));
}
