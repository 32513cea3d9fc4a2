//! Translates a network policy between E2B's form and ours.
//!
//! In E2B's, `allowOut` makes exceptions to `denyOut`, and all else is reached. In ours, `allow` is all that is reached,
//! and `deny` makes the exceptions.

use super::messages::network::{Egress, Update};
use crate::http::extract::{Path, Required};
use crate::http::{Answer, SharedCore, Who};
use axum::http::StatusCode;
use brood_api::Network;
use brood_api::policy::{EVERYWHERE, MAX_ENTRIES, Policy};
use brood_core::{Error, Result, refuse};
use ipnet::{Ipv4Net, Ipv6Net};
use std::net::{Ipv4Addr, Ipv6Addr};

/// Reads an address or a range. A host's name gives `None`.
fn range(entry: &str) -> Option<Ipv4Net> {
    let range = entry.parse().or_else(|_| entry.parse::<Ipv4Addr>().map(Ipv4Net::from));
    range.ok().map(|range| range.trunc())
}

fn is_everywhere(entry: &str) -> bool {
    range(entry) == Some(EVERYWHERE)
}

fn is_ipv6(entry: &str) -> bool {
    entry.parse::<Ipv6Net>().is_ok() || entry.parse::<Ipv6Addr>().is_ok()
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

/// Cuts the allowed ranges out of the denied ones, because in our form a denial wins.
fn without_holes(deny: Vec<String>, holes: &[Ipv4Net]) -> Result<Vec<String>> {
    let meets_a_hole =
        |whole: &Ipv4Net| holes.iter().any(|hole| hole.contains(whole) || whole.contains(hole));
    let mut rest = Vec::new();
    for entry in deny {
        match range(&entry).filter(meets_a_hole) {
            Some(whole) => subtract(whole, holes, &mut rest),
            None => rest.push(entry),
        }
    }
    if rest.len() > MAX_ENTRIES {
        refuse!(BadRequest, "`allowOut` cuts `denyOut` into more than {MAX_ENTRIES} ranges");
    }
    Ok(rest)
}

/// Returns the policy in our form. It keeps the limits on bandwidth and connections that `before` has.
pub fn translate(egress: Egress, allow_internet_access: Option<bool>, before: &Network) -> Result<Network> {
    let mut allow = egress.allow_out.unwrap_or_default();
    let mut deny = egress.deny_out.unwrap_or_default();
    if allow.iter().any(|entry| range(entry).is_none()) {
        allow.extend(egress.dns_servers.iter().flatten().map(Ipv4Addr::to_string));
    }
    // Sandboxes have no IPv6 to deny.
    deny.retain(|entry| !is_ipv6(entry));
    let given = Network { enabled: true, allow: allow.clone(), deny: deny.clone(), ..before.clone() };
    Policy::parse(&given).map_err(Error::bad_request)?;

    if allow_internet_access == Some(false) || deny.iter().any(|entry| is_everywhere(entry)) {
        return Ok(Network { enabled: !allow.is_empty(), deny: Vec::new(), ..given });
    }
    if let Some(name) = allow.iter().find(|entry| range(entry).is_none()) {
        refuse!(BadRequest, "allowing the name {name} takes {EVERYWHERE} in `denyOut`");
    }
    let holes: Vec<_> = allow.iter().filter_map(|entry| range(entry)).collect();
    let deny = without_holes(deny, &holes)?;
    // The allowed entries stay beside the whole internet, because they may open private ranges.
    if !holes.is_empty() && !holes.contains(&EVERYWHERE) {
        allow.push(EVERYWHERE.to_string());
    }
    Ok(Network { allow, deny, ..given })
}

/// Returns the policy in E2B's form.
pub fn describe(network: &Network) -> Egress {
    let mut allow_out = Vec::new();
    if network.enabled {
        allow_out.extend(network.allow.iter().filter(|entry| !is_everywhere(entry)).cloned());
    }
    let mut deny_out = network.deny.clone();
    let allows_all = network.allow.is_empty() || network.allow.iter().any(|entry| is_everywhere(entry));
    if !network.enabled || !allows_all {
        deny_out.push(EVERYWHERE.to_string());
    }
    let unless_empty = |list: Vec<String>| (!list.is_empty()).then_some(list);
    Egress { allow_out: unless_empty(allow_out), deny_out: unless_empty(deny_out), dns_servers: None }
}

pub async fn update(
    core: SharedCore,
    caller: Who,
    Path(id): Path<String>,
    Required(request): Required<Update>,
) -> Answer<StatusCode> {
    request.unknown.check()?;
    let before = core.sandbox(&id)?.describe().network;
    let network = translate(request.egress, request.allow_internet_access, &before)?;
    core.sandbox(&id)?.set_network(&caller, network).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn egress(allow: &str, deny: &str) -> Egress {
        let list = |text: &str| (!text.is_empty()).then(|| text.split(' ').map(String::from).collect());
        Egress { allow_out: list(allow), deny_out: list(deny), dns_servers: None }
    }

    fn policy(allow: &str, deny: &str) -> Result<(bool, String, String)> {
        let it = translate(egress(allow, deny), None, &Network::default())?;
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
    fn name_servers_are_allowed_only_beside_a_name() {
        let allowed = |allow| {
            let dns_servers = Some(vec![Ipv4Addr::new(192, 0, 2, 53)]);
            translate(Egress { dns_servers, ..egress(allow, "0.0.0.0/0") }, None, &Network::default())
                .unwrap()
                .allow
        };
        assert_eq!(allowed("a.example"), ["a.example", "192.0.2.53"]);
        assert_eq!(allowed("192.0.2.1"), ["192.0.2.1"]);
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
                describe(&translate(egress(allow, deny), None, &Network::default()).unwrap()),
                egress(allow, deny)
            );
        }
    }
}
