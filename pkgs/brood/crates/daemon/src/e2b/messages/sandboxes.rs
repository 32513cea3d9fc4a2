//! The request for a sandbox, and the descriptions of one.

use super::network::{NetworkDetails, NewNetwork};
use crate::e2b::unknown_fields::UnknownFields;
use brood_api::Env;
use serde::{Deserialize, Serialize};

/// An idempotency key is stored with a hash of this request as it is serialized. A change to the fields or to their
/// order would therefore refuse a create that is repeated across an upgrade.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase", expecting = "struct New")]
pub struct NewSandbox {
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(rename = "timeout")]
    pub timeout_seconds: Option<u64>,
    pub cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    pub memory_mb: Option<u32>,
    pub auto_pause: Option<bool>,
    pub auto_resume: Option<Switch>,
    /// This changes nothing: every sandbox has an access token, and the SDKs use one if they get it.
    pub secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    pub allow_internet_access: Option<bool>,
    pub network: Option<NewNetwork>,
    pub metadata: Option<Env>,
    pub env_vars: Option<Env>,
    pub volume_mounts: Option<Vec<VolumeMount>>,
    /// With `false`, a pause at the timeout keeps only the disk.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auto_pause_memory: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub paused_retention_seconds: Option<u64>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Serialize, Deserialize)]
pub struct Switch {
    pub enabled: bool,
}

#[derive(Serialize, Deserialize)]
pub struct VolumeMount {
    pub name: String,
    pub path: String,
}

/// A sandbox as a listing shows it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxSummary {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "clientID")]
    pub host_id: String,
    #[serde(rename = "templateID")]
    pub template: String,
    pub alias: String,
    pub state: RunState,
    pub started_at: String,
    pub end_at: String,
    pub cpu_count: u8,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_size_mb: u32,
    pub envd_version: &'static str,
    pub metadata: Env,
    pub volume_mounts: Vec<VolumeMount>,
    pub paused_retention_seconds: Option<u64>,
    /// The time at which a paused sandbox is deleted.
    pub expires_at: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Running,
    Paused,
}

/// A sandbox with its settings and all that a client needs to reach it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxDetails {
    #[serde(flatten)]
    pub summary: SandboxSummary,
    pub domain: Option<String>,
    pub envd_access_token: String,
    /// Even a sandbox that takes public traffic has one, for the SDKs' calls on its code interpreter's contexts.
    pub traffic_access_token: String,
    pub allow_internet_access: bool,
    pub network: NetworkDetails,
    pub lifecycle: Lifecycle,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Lifecycle {
    pub on_timeout: TimeoutAction,
    pub auto_resume: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeoutAction {
    Kill,
    Pause,
}

/// One result of a fork.
#[derive(Serialize)]
pub struct ForkedSandbox {
    pub sandbox: SandboxDetails,
}

/// One item of a fleet's listing.
#[derive(Serialize)]
#[serde(untagged)]
pub enum ListedSandbox {
    Local(Box<SandboxSummary>),
    /// Another host's item passes through unread, because a later release may have fields that this one lacks.
    Remote(serde_json::Value),
}

impl ListedSandbox {
    /// Returns the text by which a listing is ordered, which is also the token for the page after this item.
    pub fn position(&self) -> String {
        match self {
            Self::Local(sandbox) => format!("{}_{}", sandbox.started_at, sandbox.id),
            Self::Remote(fields) => {
                let started_at = fields["startedAt"].as_str().unwrap_or_default();
                let id = fields["sandboxID"].as_str().unwrap_or_default();
                format!("{started_at}_{id}")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::e2b::messages::network::Egress;
    use serde_json::json;

    fn summary() -> SandboxSummary {
        SandboxSummary {
            id: "s1".into(),
            host_id: "h1".into(),
            template: "base".into(),
            alias: "base".into(),
            state: RunState::Paused,
            started_at: "2026-03-01T00:00:00Z".into(),
            end_at: "2026-03-01T00:05:00Z".into(),
            cpu_count: 2,
            memory_mb: 512,
            disk_size_mb: 1024,
            envd_version: "0.5.7",
            metadata: Env::new(),
            volume_mounts: vec![VolumeMount { name: "data".into(), path: "/data".into() }],
            paused_retention_seconds: None,
            expires_at: None,
        }
    }

    #[test]
    fn a_sandbox_shows_what_it_lacks_as_null_but_leaves_out_an_empty_list_of_its_policy() {
        let egress = Egress { deny_out: Some(vec!["192.0.2.1".into()]), ..Egress::default() };
        let sandbox = SandboxDetails {
            summary: summary(),
            domain: None,
            envd_access_token: "token".into(),
            traffic_access_token: "other".into(),
            allow_internet_access: true,
            network: NetworkDetails {
                allow_public_traffic: true,
                mask_request_host: None,
                https_ports: Default::default(),
                egress,
            },
            lifecycle: Lifecycle { on_timeout: TimeoutAction::Kill, auto_resume: false },
        };
        let expected = json!({"sandbox": {
            "sandboxID": "s1", "clientID": "h1", "templateID": "base", "alias": "base", "state": "paused",
            "startedAt": "2026-03-01T00:00:00Z", "endAt": "2026-03-01T00:05:00Z",
            "cpuCount": 2, "memoryMB": 512, "diskSizeMB": 1024, "envdVersion": "0.5.7", "metadata": {},
            "volumeMounts": [{"name": "data", "path": "/data"}],
            "pausedRetentionSeconds": null, "expiresAt": null,
            "domain": null, "envdAccessToken": "token", "trafficAccessToken": "other", "allowInternetAccess": true,
            "network": {"allowPublicTraffic": true, "denyOut": ["192.0.2.1"]},
            "lifecycle": {"onTimeout": "kill", "autoResume": false},
        }});
        assert_eq!(json!(ForkedSandbox { sandbox }), expected);
    }

    #[test]
    fn another_hosts_sandbox_keeps_its_fields_and_is_ordered_like_ours() {
        let local = ListedSandbox::Local(Box::new(summary()));
        let mut fields = json!(local);
        fields["later"] = json!([1]);
        let remote = ListedSandbox::Remote(fields.clone());
        assert_eq!(json!(remote), fields);
        assert_eq!(local.position(), "2026-03-01T00:00:00Z_s1");
        assert_eq!(remote.position(), local.position());
    }

    #[test]
    fn a_create_keeps_the_text_that_its_idempotency_key_hashes() {
        let given =
            r#"{"mcp": null, "network": {"denyOut": [], "rules": {}}, "timeout": 5, "templateID": "a"}"#;
        let request: NewSandbox = serde_json::from_str(given).unwrap();
        let expected = concat!(
            r#"{"templateID":"a","timeout":5,"cpuCount":null,"memoryMB":null,"autoPause":null,"autoResume":null,"#,
            r#""secure":null,"allow_internet_access":null,"#,
            r#""network":{"allowPublicTraffic":null,"denyOut":[],"rules":{}},"#,
            r#""metadata":null,"envVars":null,"volumeMounts":null,"mcp":null}"#,
        );
        assert_eq!(serde_json::to_string(&request).unwrap(), expected);
    }
}
