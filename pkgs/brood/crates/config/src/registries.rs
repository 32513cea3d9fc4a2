//! How to reach each registry.

use brood_api::name;
use serde::{Deserialize, Deserializer, de::Error};
use std::collections::BTreeMap;
use std::path::PathBuf;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    /// Each `HOST[:PORT][/PREFIX]`, tried in order before the registry itself. A mirror's own table says how to reach it.
    #[serde(deserialize_with = "mirrors")]
    pub mirrors: Vec<String>,
    /// The registry itself is never asked.
    pub mirrors_only: bool,
    /// PEM certificates to trust beside the system's.
    #[serde(deserialize_with = "crate::values::path")]
    pub ca_file: Option<PathBuf>,
    /// Plain HTTP.
    pub insecure: bool,
    /// Keys that are not admins' may pull from it even at a private address.
    pub for_all_keys: bool,
}

fn mirrors<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let spell = |mirror: &String| {
        let (host, prefix) = mirror.split_at(mirror.find('/').unwrap_or(mirror.len()));
        let is_usable = format!("r.test{prefix}/a").parse::<name::Name>().is_ok();
        let spelled = name::registry(host).ok().filter(|_| is_usable).map(|host| host + prefix);
        spelled.ok_or_else(|| {
            Error::custom(format!("the mirror {mirror:?} is not HOST[:PORT][/PREFIX], with no scheme"))
        })
    };
    Vec::<String>::deserialize(from)?.iter().map(spell).collect()
}

pub(crate) fn tables<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, Registry>, D::Error> {
    let spell =
        |(host, table): (String, Registry)| Ok((name::registry(&host).map_err(Error::custom)?, table));
    BTreeMap::deserialize(from)?.into_iter().map(spell).collect()
}
