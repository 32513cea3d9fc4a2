//! The file that `include` names: what the API needs on a host that is set up after its configuration was built.

use crate::fleet::{self, DeclaredKey};
use crate::values;
use serde::{Deserialize, Deserializer};
use std::collections::BTreeMap;
use std::path::PathBuf;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Included {
    pub tls_certificate: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    #[serde(deserialize_with = "origin")]
    pub preview_url: Option<String>,
    #[serde(deserialize_with = "fleet::keys")]
    pub keys: BTreeMap<String, DeclaredKey>,
}

fn origin<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    values::origin(from).map(Some)
}
