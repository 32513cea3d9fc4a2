//! What the caller says about one pull.

use crate::urls;
use brood_api::name;
use brood_api::{BuildEvent, Credential, Pull};
use brood_config::Registry;
use std::collections::BTreeMap;
use std::time::Duration;
use url::Url;

/// Who pulls, and how.
pub struct Access<'a> {
    pub registries: &'a BTreeMap<String, Registry>,
    /// For connecting, and for each silence.
    pub timeout: Duration,
    /// The name of a key that is not an admin's.
    pub tenant: Option<&'a str>,
    pub pull: Pull,
    /// By `HOST[:PORT]`. A mirror gets only its own entry.
    pub credentials: BTreeMap<String, Credential>,
    pub report: &'a (dyn Fn(BuildEvent) + Sync),
    /// Told how many bytes of layers are about to be downloaded. Its error ends the pull.
    pub make_room: &'a (dyn Fn(u64) -> anyhow::Result<()> + Sync),
}

impl Access<'_> {
    /// Finds the operator's table for the host and port of `url`.
    pub(crate) fn table(&self, url: &Url) -> Option<&Registry> {
        // This spelling turns Docker Hub's other names into the one that its table has.
        let spelled = name::registry(urls::authority(url)).ok()?;
        if let Some(table) = self.registries.get(&spelled) {
            return Some(table);
        }
        // A table's name may state the usual port, or spell an IP address in another way than a URL does.
        let names_the_origin = |host: &str| {
            urls::parse(&format!("{}://{host}", url.scheme())).is_some_and(|it| urls::same_origin(&it, url))
        };
        self.registries.iter().find(|(host, _)| names_the_origin(host)).map(|(_, table)| table)
    }
}
