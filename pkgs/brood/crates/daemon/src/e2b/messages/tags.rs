//! A template's tags.

use crate::e2b::unknown_fields::UnknownFields;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Deserialize)]
pub struct AssignTags {
    /// This is a name, with a tag or a build's id after a colon.
    pub target: String,
    pub tags: BTreeSet<String>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Serialize)]
pub struct AssignedTags {
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub tags: BTreeSet<String>,
}

#[derive(Deserialize)]
pub struct RemoveTags {
    pub name: String,
    pub tags: BTreeSet<String>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TagInfo {
    pub tag: String,
    #[serde(rename = "buildID")]
    pub build_id: String,
    pub created_at: String,
}
