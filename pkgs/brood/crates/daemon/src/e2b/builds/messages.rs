//! The JSON of builds, in the order in which a client meets it.

use crate::e2b::unknown_fields::UnknownFields;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "struct Asked")]
pub struct NewBuild {
    pub name: Option<String>,
    /// This names the template when `name` is missing.
    pub alias: Option<String>,
    pub tags: Option<BTreeSet<String>>,
    pub cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    pub min_free_disk_mb: Option<u32>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Serialize)]
pub struct AcceptedBuild {
    #[serde(rename = "templateID")]
    template: String,
    #[serde(rename = "buildID")]
    id: String,
    public: bool,
    names: [String; 1],
    aliases: [String; 1],
    tags: BTreeSet<String>,
}

impl AcceptedBuild {
    /// A template has one name, which serves as its id and its alias too.
    pub fn new(template: &str, id: String, tags: BTreeSet<String>) -> Self {
        Self {
            template: template.into(),
            id,
            public: false,
            names: [template.into()],
            aliases: [template.into()],
            tags,
        }
    }
}

#[derive(Serialize)]
pub struct UploadLink {
    /// The host has the archive already, so the client need not send it.
    pub present: bool,
    pub url: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    pub from_image: Option<String>,
    pub from_template: Option<String>,
    pub from_image_registry: Option<Registry>,
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    pub steps: Vec<GivenStep>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Deserialize)]
pub struct Registry {
    /// This stays text, because the refusal of a cloud's login repeats it.
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub username: String,
    #[serde(default)]
    pub password: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", expecting = "struct Given")]
pub struct GivenStep {
    /// This stays text, because the log repeats it, and an unknown kind fails the build at that step.
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub args: Vec<String>,
    pub files_hash: Option<String>,
    pub force: Option<bool>,
}

/// The part of the log that a poll asks for.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LogWindow {
    #[serde(default)]
    pub logs_offset: usize,
    pub limit: Option<usize>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BuildStatus {
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(rename = "buildID")]
    pub id: String,
    #[serde(flatten)]
    pub phase: Phase,
    /// The protocol repeats the text of each entry here.
    pub logs: Vec<String>,
    pub log_entries: Vec<LogEntry>,
}

#[derive(Clone, Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
pub enum Phase {
    Waiting,
    Building,
    Ready,
    Error { reason: FailureReason },
}

#[derive(Clone, Serialize)]
pub struct FailureReason {
    pub message: String,
    /// This is a step's number, `base` or `finalize`. By it, the SDKs point at a line of the user's program.
    pub step: String,
}

#[derive(Clone, Serialize)]
pub struct LogEntry {
    pub timestamp: String,
    pub level: Level,
    pub message: String,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Debug,
    Info,
    Error,
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn an_accepted_build_has_its_name_everywhere() {
        let expected = json!({"templateID": "a", "buildID": "b", "public": false, "names": ["a"], "aliases": ["a"], "tags": ["v1"]});
        assert_eq!(json!(AcceptedBuild::new("a", "b".into(), ["v1".into()].into())), expected);
    }

    #[test]
    fn only_a_failed_build_has_a_reason() {
        let status = |phase| {
            let entry = LogEntry { timestamp: "now".into(), level: Level::Info, message: "hi".into() };
            let logs = vec!["hi".into()];
            json!(BuildStatus { template: "a".into(), id: "b".into(), phase, logs, log_entries: vec![entry] })
        };
        let mut expected = json!({
            "templateID": "a", "buildID": "b", "logs": ["hi"],
            "logEntries": [{"timestamp": "now", "level": "info", "message": "hi"}],
        });
        for (phase, name) in
            [(Phase::Waiting, "waiting"), (Phase::Building, "building"), (Phase::Ready, "ready")]
        {
            expected["status"] = json!(name);
            assert_eq!(status(phase), expected);
        }
        expected["status"] = json!("error");
        expected["reason"] = json!({"message": "no", "step": "2"});
        let reason = FailureReason { message: "no".into(), step: "2".into() };
        assert_eq!(status(Phase::Error { reason }), expected);
    }

    #[test]
    fn a_clouds_login_and_an_unknown_step_are_read_so_that_they_can_be_named() {
        let given =
            json!({"fromImageRegistry": {"type": "aws", "awsRegion": "x"}, "steps": [{"type": "odd"}]});
        let start: Start = serde_json::from_value(given).unwrap();
        assert_eq!(start.from_image_registry.unwrap().kind, "aws");
        assert_eq!(start.steps[0].kind, "odd");
        assert!(start.unknown.check().is_ok());
    }
}
