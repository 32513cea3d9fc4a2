//! The parts of an image's configuration that no command inherits: those for a build on it, and for Compose.

use crate::nullable::or_default;
use anyhow::{Result, ensure};
use brood_api::{Env, Healthcheck, ImageNotes};
use serde::{Deserialize, de::IgnoredAny};
use std::collections::BTreeMap;

/// Each listing of templates has them.
const MAX_NOTES_BYTES: usize = 64 << 10;

#[derive(Clone, Default)]
pub struct Extras {
    pub shell: Vec<String>,
    pub on_build: Vec<String>,
    pub notes: ImageNotes,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Written {
    #[serde(deserialize_with = "or_default")]
    shell: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    on_build: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    labels: BTreeMap<String, Option<String>>,
    #[serde(deserialize_with = "or_default")]
    exposed_ports: BTreeMap<String, IgnoredAny>,
    #[serde(deserialize_with = "or_default")]
    volumes: BTreeMap<String, IgnoredAny>,
    stop_signal: Option<String>,
    #[serde(deserialize_with = "or_default")]
    healthcheck: Check,
}

/// Times are in nanoseconds, and 0 stands for the default.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Check {
    #[serde(deserialize_with = "or_default")]
    test: Vec<String>,
    interval: u64,
    timeout: u64,
    start_period: u64,
    start_interval: u64,
    retries: u32,
}

impl Written {
    /// Some tools put whole bills of materials in labels, which are then left out.
    pub fn read(self) -> Result<Extras> {
        let mut notes = ImageNotes {
            labels: Env::from_iter(
                self.labels.into_iter().map(|(name, value)| (name, value.unwrap_or_default())),
            ),
            exposed_ports: self.exposed_ports.into_keys().collect(),
            volumes: self.volumes.into_keys().collect(),
            stop_signal: self.stop_signal.filter(|signal| !signal.is_empty()),
            healthcheck: self.healthcheck.read(&self.shell),
        };
        let fits =
            |notes: &ImageNotes| serde_json::to_vec(notes).is_ok_and(|json| json.len() <= MAX_NOTES_BYTES);
        if !fits(&notes) {
            notes.labels.clear();
        }
        ensure!(fits(&notes), "its ports, volumes and health check are over {MAX_NOTES_BYTES} bytes");
        Ok(Extras { shell: self.shell, on_build: self.on_build, notes })
    }
}

impl Check {
    fn read(self, shell: &[String]) -> Option<Healthcheck> {
        let command = match self.test.split_first()? {
            (kind, argv) if kind == "CMD" => argv.into(),
            (kind, line) if kind == "CMD-SHELL" && shell.is_empty() => {
                [&["/bin/sh".into(), "-c".into()], line].concat()
            }
            (kind, line) if kind == "CMD-SHELL" => [shell, line].concat(),
            _ => return None,
        };
        let [interval_ms, timeout_ms, start_period_ms, start_interval_ms] =
            [self.interval, self.timeout, self.start_period, self.start_interval]
                .map(|nanos| (nanos > 0).then(|| nanos.div_ceil(1_000_000)));
        let retries = Some(self.retries).filter(|count| *count > 0);
        Some(Healthcheck { command, interval_ms, timeout_ms, start_period_ms, start_interval_ms, retries })
    }
}

#[test]
fn notes_are_read_as_docker_writes_them() {
    let read = |json: &str| serde_json::from_str::<Written>(json).unwrap().read().unwrap().notes;
    let notes = read(
        r#"{"Labels": null, "ExposedPorts": {"80/tcp": {}}, "StopSignal": "SIGQUIT",
            "Healthcheck": {"Test": ["CMD-SHELL", "a b"], "Interval": 5000000000}}"#,
    );
    let check = notes.healthcheck.unwrap();
    assert_eq!((notes.exposed_ports, notes.stop_signal), (vec!["80/tcp".into()], Some("SIGQUIT".into())));
    assert_eq!(check.command, ["/bin/sh", "-c", "a b"]);
    assert_eq!((check.interval_ms, check.timeout_ms), (Some(5000), None));
    assert!(read(r#"{"Healthcheck": {"Test": ["NONE"]}}"#).is_empty());
    assert!(read(&format!(r#"{{"Labels": {{"a": "{}"}}}}"#, "x".repeat(MAX_NOTES_BYTES))).is_empty());
}
