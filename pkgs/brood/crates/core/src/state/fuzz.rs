//! The checks that property tests and fuzz targets share. Each daemon rewrites what it read of the
//! last one's, so whatever it accepts must come through that unchanged.

use crate::state::label::Label;
use crate::state::record::Record;
use brood_api::SetPool;
use brood_tape::{JSON_WORDS, Tape};
use brood_wire::worker::Hello;
use serde::{Serialize, de::DeserializeOwned};

// Each starts a JSON column of the first release's database.
const SPEC: &str = r#"{"image_id""#;
const POOL: &str = r#"{"hot""#;
const RECORD: &str = r#"{"sandbox""#;

fn column(start: &str) -> &'static str {
    include_str!("../../released/state.sql").split('\'').find(|text| text.starts_with(start)).unwrap()
}

/// Damages the sample, and returns whether it could still be read. If so, it must survive being written and read again.
fn survives<T: Serialize>(tape: &mut Tape, sample: &str, read: impl Fn(&[u8]) -> Option<T>) -> bool {
    let bytes = tape.damage(sample, JSON_WORDS);
    let Some(value) = read(&bytes) else {
        assert_ne!(bytes, sample.as_bytes());
        return false;
    };
    let written = serde_json::to_string(&value).unwrap();
    let again = read(written.as_bytes()).unwrap_or_else(|| panic!("cannot read back {written}"));
    assert_eq!(serde_json::to_string(&again).unwrap(), written);
    true
}

fn json<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    brood_api::lenient::from_slice(bytes).ok()
}

pub fn label(tape: &mut Tape) -> bool {
    let member = r#"{"Member": {"template": "base", "spec": "5f70", "edition": "1", "parked": true,
        "born": {"secs": 7, "nanos": 999999999}}}"#;
    let record = column(RECORD);
    let lease = format!(r#"{{"Lease": [{record}, {{"env": {{"A": "1"}}, "user": "ann", "workdir": "/"}}]}}"#);
    let sample = tape.pick(&[member, &lease]);
    survives(tape, sample, |bytes| {
        Label::of(&Hello { label: Some(str::from_utf8(bytes).ok()?.into()), ..Hello::default() })
    })
}

/// Checks a pool's row, or a sandbox's, whose record a lease file holds too.
pub fn row(tape: &mut Tape) -> bool {
    match tape.below(4) {
        0 => survives(tape, column(POOL), json::<SetPool>),
        _ => survives(tape, column(RECORD), |bytes| Record::decode(bytes).ok()),
    }
}

#[test]
fn a_label_is_refused_or_survives_being_rewritten() {
    brood_tape::property(1000, label);
}

#[test]
fn a_row_is_refused_or_survives_being_rewritten() {
    brood_tape::property(1000, row);
}

/// A spec has no fuzz target, so this test alone covers it.
#[test]
fn a_spec_is_refused_or_survives_being_rewritten() {
    use crate::state::spec::Spec;
    brood_tape::property(1000, |tape| survives(tape, column(SPEC), json::<Spec>));
}

#[test]
fn a_timing_is_read_back_to_its_last_digit() {
    let stored = column(RECORD).replace(r#""start_ms":0.0"#, r#""start_ms":0.11844674407370955"#);
    assert!(json::<Record>(stored.as_bytes()).unwrap().encode().contains("0.11844674407370955"));
}
