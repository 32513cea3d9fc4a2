//! The requests that time, pause, resume and copy a sandbox.

use crate::e2b::unknown_fields::UnknownFields;
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Connect {
    #[serde(rename = "timeout")]
    pub timeout_seconds: Option<u64>,
    /// With `false`, a paused sandbox boots from its disk and loses its memory.
    pub memory: Option<bool>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Deserialize)]
pub struct Timeout {
    #[serde(rename = "timeout")]
    pub seconds: u64,
}

#[derive(Deserialize)]
pub struct Refresh {
    #[serde(rename = "duration")]
    pub seconds: Option<u64>,
}

#[derive(Deserialize)]
pub struct Pause {
    /// With `false`, only the disk is kept.
    pub memory: Option<bool>,
    /// This changes nothing: no guest is paused unless it has answered, and has written out its disks.
    #[serde(rename = "requireHealthyGuest")]
    pub _strict: Option<bool>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Deserialize)]
pub struct SetRetention {
    /// With null, a paused sandbox stays until it is killed.
    #[serde(rename = "pausedRetentionSeconds")]
    pub seconds: Option<u64>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Deserialize)]
pub struct Fork {
    #[serde(rename = "timeout")]
    pub timeout_seconds: Option<u64>,
    pub count: Option<u32>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Deserialize)]
pub struct Snapshot {
    pub name: Option<String>,
    /// With `false`, only the disk is kept.
    pub memory: Option<bool>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[test]
fn each_request_reads_its_seconds_under_the_protocols_name() {
    use serde_json::from_str;

    let text = r#"{"timeout": 5, "duration": 7}"#;
    assert_eq!(from_str::<Timeout>(text).unwrap().seconds, 5);
    assert_eq!(from_str::<Refresh>(text).unwrap().seconds, Some(7));
    assert_eq!(from_str::<Connect>(text).unwrap().timeout_seconds, Some(5));
    let fork: Fork = from_str(text).unwrap();
    assert_eq!(fork.timeout_seconds, Some(5));
    assert_eq!(fork.unknown.check().unwrap_err().to_string(), "brood does not support `duration`");
    assert!(from_str::<Timeout>("{}").is_err());
}
