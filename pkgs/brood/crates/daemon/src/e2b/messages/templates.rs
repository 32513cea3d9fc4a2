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

#[test]
fn a_templates_name_is_its_id() {
    use serde_json::json;

    assert_eq!(json!(SnapshotInfo::named("a")), json!({"snapshotID": "a", "names": ["a"]}));
    let found = FoundTemplate { name: "a".into(), public: true };
    assert_eq!(json!(found), json!({"templateID": "a", "public": true}));
}
