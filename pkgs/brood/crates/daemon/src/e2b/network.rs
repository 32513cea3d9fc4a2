//! Between the two forms of a network policy.
//!
//! In E2B's, `allowOut` makes exceptions to `denyOut`, and all else is reached. In ours, `allow` is all that is reached,
//! and `deny` makes the exceptions.

use super::Others;
use crate::api::extract::{Path, Required};
use crate::api::{Answer, Shared, Who};
use crate::error::{bad_request, refuse};
use anyhow::Result;
use axum::http::StatusCode;
use brood_api::Network;
use brood_api::policy::{EVERYWHERE, MAX_ENTRIES, Policy};
use ipnet::{Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};
use std::net::{Ipv4Addr, Ipv6Addr};

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Egress {
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deny_out: Option<Vec<String>>,
}

fn range(entry: &str) -> Option<Ipv4Net> {
    entry.parse().or_else(|_| entry.parse::<Ipv4Addr>().map(Ipv4Net::from)).ok().map(|it| it.trunc())
}

/// Adds to `rest` what lies in `whole` and in none of the holes.
fn subtract(whole: Ipv4Net, holes: &[Ipv4Net], rest: &mut Vec<String>) {
    if rest.len() > MAX_ENTRIES || holes.iter().any(|hole| hole.contains(&whole)) {
        return;
    }
    match whole.subnets(whole.prefix_len() + 1) {
        Ok(halves) if holes.iter().any(|hole| whole.contains(hole)) => {
            halves.for_each(|half| subtract(half, holes, rest))
        }
        _ => rest.push(whole.to_string()),
    }
}

impl Egress {
    pub fn is_empty(&self) -> bool {
        self.allow_out.iter().chain(&self.deny_out).all(Vec::is_empty)
    }

    /// With the limits on bandwidth and connections that `before` has.
    pub fn policy(self, allow_internet_access: Option<bool>, before: &Network) -> Result<Network> {
        let [mut allow, mut deny] = [self.allow_out, self.deny_out].map(Option::unwrap_or_default);
        // Sandboxes have no IPv6 to deny.
        deny.retain(|entry| entry.parse::<Ipv6Net>().is_err() && entry.parse::<Ipv6Addr>().is_err());
        let given = Network { enabled: true, allow: allow.clone(), deny: deny.clone(), ..before.clone() };
        Policy::parse(&given).map_err(bad_request)?;
        if allow_internet_access == Some(false) || deny.iter().any(|entry| range(entry) == Some(EVERYWHERE)) {
            return Ok(Network { enabled: !allow.is_empty(), deny: Vec::new(), ..given });
        }
        if let Some(name) = allow.iter().find(|entry| range(entry).is_none()) {
            refuse!(BadRequest, "allowing the name {name} takes {EVERYWHERE} in `denyOut`");
        }
        let (holes, mut rest) = (Vec::from_iter(allow.iter().filter_map(|entry| range(entry))), Vec::new());
        for entry in deny {
            match range(&entry).filter(|it| holes.iter().any(|hole| hole.contains(it) || it.contains(hole))) {
                Some(whole) => subtract(whole, &holes, &mut rest),
                None => rest.push(entry),
            }
        }
        if rest.len() > MAX_ENTRIES {
            refuse!(BadRequest, "`allowOut` cuts `denyOut` into more than {MAX_ENTRIES} ranges");
        }
        // The entries stay, since they may open private ranges.
        if !holes.is_empty() && !holes.contains(&EVERYWHERE) {
            allow.push(EVERYWHERE.to_string());
        }
        Ok(Network { allow, deny: rest, ..given })
    }
}

pub fn describe(Network { enabled, allow, deny, .. }: &Network) -> Egress {
    let is_all = |entry: &String| range(entry) == Some(EVERYWHERE);
    let is_closed = !enabled || !(allow.is_empty() || allow.iter().any(is_all));
    let allow_out = allow.iter().filter(|entry| *enabled && !is_all(entry)).cloned().collect();
    let deny_out = deny.iter().cloned().chain(is_closed.then(|| EVERYWHERE.to_string())).collect();
    let [allow_out, deny_out] = [allow_out, deny_out].map(|list: Vec<_>| (!list.is_empty()).then_some(list));
    Egress { allow_out, deny_out }
}

#[derive(Deserialize)]
pub struct Update {
    allow_internet_access: Option<bool>,
    #[serde(flatten)]
    egress: Egress,
    #[serde(flatten)]
    others: Others,
}

pub async fn update(
    daemon: Shared,
    caller: Who,
    Path(id): Path<String>,
    Required(Update { allow_internet_access, egress, others }): Required<Update>,
) -> Answer<StatusCode> {
    others.check(&[])?;
    let network = egress.policy(allow_internet_access, &daemon.sandboxes.get(&id)?.network)?;
    tokio::spawn(daemon.0.set_network(caller.0, id, network)).await??;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn egress(allow: &str, deny: &str) -> Egress {
        let list = |text: &str| (!text.is_empty()).then(|| text.split(' ').map(String::from).collect());
        Egress { allow_out: list(allow), deny_out: list(deny) }
    }

    fn policy(allow: &str, deny: &str) -> Result<(bool, String, String)> {
        let it = egress(allow, deny).policy(None, &Network::default())?;
        Ok((it.enabled, it.allow.join(" "), it.deny.join(" ")))
    }

    #[test]
    fn what_is_allowed_wins_over_what_is_denied() {
        assert_eq!(policy("", "0.0.0.0/0 ::/0").unwrap(), (false, "".into(), "".into()));
        assert_eq!(policy("a.example", "0.0.0.0/0").unwrap(), (true, "a.example".into(), "".into()));
        assert_eq!(policy("", "192.0.2.1").unwrap(), (true, "".into(), "192.0.2.1".into()));
        assert_eq!(policy("0.0.0.0/0", "192.0.2.1").unwrap(), (true, "0.0.0.0/0".into(), "".into()));
        assert_eq!(
            policy("192.0.2.1", "192.0.2.0/29").unwrap(),
            (true, "192.0.2.1 0.0.0.0/0".into(), "192.0.2.0/32 192.0.2.2/31 192.0.2.4/30".into())
        );
    }

    #[test]
    fn what_cannot_be_said_is_refused() {
        let many = Vec::from_iter((0..64).map(|n| format!("{}.9.9.9", 128 + n))).join(" ");
        for (allow, deny) in [("a.example", ""), ("", "a;b"), (&many, "128.0.0.0/1")] {
            assert!(policy(allow, deny).is_err(), "{allow} {deny}");
        }
    }

    #[test]
    fn the_usual_policies_are_described_as_they_were_given() {
        for (allow, deny) in
            [("", ""), ("", "0.0.0.0/0"), ("a.example", "0.0.0.0/0"), ("10.0.0.1", "192.0.2.1")]
        {
            assert_eq!(
                describe(&egress(allow, deny).policy(None, &Network::default()).unwrap()),
                egress(allow, deny)
            );
        }
    }
}
