//! Templates, and the snapshots of sandboxes, which are templates too.

use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SnapshotFilter {
    #[serde(rename = "sandboxID")]
    pub sandbox: Option<String>,
    pub name: Option<String>,
    pub limit: Option<usize>,
    pub next_token: Option<String>,
}

#[derive(Serialize)]
pub struct SnapshotInfo {
    #[serde(rename = "snapshotID")]
    id: String,
    names: [String; 1],
}

impl SnapshotInfo {
    /// A template has one name, which serves as its id too.
    pub fn named(name: &str) -> Self {
        Self { id: name.into(), names: [name.into()] }
    }
}

#[derive(Serialize)]
pub struct FoundTemplate {
    #[serde(rename = "templateID")]
    pub name: String,
    pub public: bool,
}

/// A listing also ignores `teamID`, because a key is its own team.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Page {
    pub limit: Option<usize>,
    pub next_token: Option<String>,
}

/// Each field is a list with commas between its items.
#[derive(Deserialize)]
pub struct BuildFilter {
    pub statuses: Option<String>,
    pub tags: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BuildState {
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Clone, Serialize)]
pub struct Size {
    #[serde(rename = "cpuCount")]
    pub vcpus: u8,
    #[serde(rename = "memoryMB")]
    pub memory_mib: u32,
    #[serde(rename = "diskSizeMB")]
    pub disk_mib: u32,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BuildInfo {
    #[serde(rename = "buildID")]
    pub id: String,
    pub status: BuildState,
    pub created_at: String,
    pub updated_at: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<String>,
    #[serde(flatten)]
    pub size: Size,
    pub envd_version: &'static str,
    /// Only a build that is ready has any.
    pub tags: Vec<String>,
    /// Whether it has the tag `default`, or was to get it.
    #[serde(skip)]
    pub is_for_default: bool,
}

/// The protocol's three ways to describe a template, in one. Each client ignores the others' fields.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TemplateInfo {
    #[serde(rename = "templateID")]
    pub id: String,
    pub names: [String; 1],
    pub aliases: [String; 1],
    pub public: bool,
    pub is_default: bool,
    pub created_at: String,
    pub updated_at: String,
    /// This is always null, since brood has keys and no accounts.
    pub created_by: (),
    pub last_spawned_at: Option<String>,
    pub spawn_count: usize,
    pub build_count: usize,
    pub build_status: BuildState,
    #[serde(rename = "buildID")]
    pub build_id: String,
    #[serde(flatten)]
    pub size: Size,
    pub envd_version: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_build: Option<BuildInfo>,
    /// A listing of templates leaves these out.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub builds: Vec<BuildInfo>,
}

#[test]
fn a_templates_name_is_its_id() {
    use serde_json::json;

    assert_eq!(json!(SnapshotInfo::named("a")), json!({"snapshotID": "a", "names": ["a"]}));
    let found = FoundTemplate { name: "a".into(), public: true };
    assert_eq!(json!(found), json!({"templateID": "a", "public": true}));
}
