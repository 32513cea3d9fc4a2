//! The queries and the answer of `/files`.

use brood_wire::task::Metadata;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct FileQuery {
    pub path: Option<String>,
}

/// The parts of a query that a signature covers, and the signature.
#[derive(Deserialize)]
pub struct SignedQuery {
    #[serde(default)]
    pub path: String,
    #[serde(default)]
    pub username: String,
    pub signature: Option<String>,
    pub signature_expiration: Option<u64>,
}

#[derive(Serialize)]
pub struct WrittenFile {
    name: Option<String>,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    #[serde(skip_serializing_if = "Metadata::is_empty")]
    metadata: Metadata,
}

impl WrittenFile {
    pub fn at(path: String, metadata: Metadata) -> Self {
        let name = std::path::Path::new(&path).file_name().and_then(|name| name.to_str());
        Self { name: name.map(String::from), kind: "file", path, metadata }
    }
}

#[test]
fn a_written_file_has_its_name_and_its_whole_path() {
    use serde_json::json;

    let expected = json!({"name": "b.txt", "type": "file", "path": "/a/b.txt"});
    assert_eq!(json!(WrittenFile::at("/a/b.txt".into(), Metadata::new())), expected);
}
