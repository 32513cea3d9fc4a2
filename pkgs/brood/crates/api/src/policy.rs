//! A sandbox's network policy, parsed. Only addresses and numbers from here ever reach nftables.

use crate::Network;
use brood_wire::limits::within;
use ipnet::Ipv4Net;
use std::net::Ipv4Addr;

pub const MAX_ENTRIES: usize = 256;
pub const MAX_CONNECTIONS: u32 = 4096;

const fn range(a: u8, b: u8, c: u8, d: u8, length: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), length)
}

pub const EVERYWHERE: Ipv4Net = range(0, 0, 0, 0, 0);

/// Not the internet. Only an entry of `allow` that lies within one of these opens any of it.
pub const PRIVATE: [Ipv4Net; 7] = [
    range(10, 0, 0, 0, 8),
    range(100, 64, 0, 0, 10),
    // Azure serves a machine's configuration from this public address.
    range(168, 63, 129, 16, 32),
    range(169, 254, 0, 0, 16),
    range(172, 16, 0, 0, 12),
    range(192, 0, 0, 0, 24),
    range(192, 168, 0, 0, 16),
];

/// No policy opens these: this network, loopback, brood's own range, multicast and what is reserved.
pub const UNREACHABLE: [Ipv4Net; 4] =
    [range(0, 0, 0, 0, 8), range(127, 0, 0, 0, 8), range(198, 18, 0, 0, 15), range(224, 0, 0, 0, 3)];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct List {
    pub ranges: Vec<Ipv4Net>,
    /// In lower case, with no final dot. Each may start with `*.`.
    names: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub enabled: bool,
    /// Never empty: the default is [`EVERYWHERE`].
    pub allow: List,
    pub deny: List,
    pub connections: u32,
}

impl List {
    fn parse(what: &str, entries: &[String]) -> Result<Self, String> {
        if entries.len() > MAX_ENTRIES {
            return Err(format!("`{what}` is over the limit of {MAX_ENTRIES} entries"));
        }
        let mut list = Self::default();
        for entry in entries {
            let name = entry.strip_suffix('.').unwrap_or(entry).to_ascii_lowercase();
            match entry.parse::<Ipv4Net>().or_else(|_| entry.parse::<Ipv4Addr>().map(Into::into)) {
                Ok(range) => list.ranges.push(range.trunc()),
                Err(_) if is_name(name.strip_prefix("*.").unwrap_or(&name)) => list.names.push(name),
                Err(_) => {
                    return Err(format!(
                        "{:?} in `{what}` is not an IPv4 address, a range such as 203.0.113.0/24, or a name such as \
                         example.com or *.example.com",
                        &entry[..entry.floor_char_boundary(300)]
                    ));
                }
            }
        }
        Ok(list)
    }

    /// `name` is in lower case, with no final dot.
    pub fn has_name(&self, name: &str) -> bool {
        self.names.iter().any(|it| it.strip_prefix('*').map_or(it == name, |suffix| name.ends_with(suffix)))
    }
}

/// A last label of digits alone is a mistyped address.
fn is_name(name: &str) -> bool {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
    };
    let is_numeric = name.rsplit('.').next().is_some_and(|last| last.bytes().all(|c| c.is_ascii_digit()));
    name.len() <= 253 && name.split('.').all(is_label) && !is_numeric
}

impl Policy {
    pub fn parse(network: &Network) -> Result<Self, String> {
        let mut allow = List::parse("allow", &network.allow)?;
        let deny = List::parse("deny", &network.deny)?;
        if let Some(range) =
            allow.ranges.iter().find(|it| UNREACHABLE.iter().any(|closed| closed.contains(*it)))
        {
            return Err(format!("no sandbox can reach {range}, so it cannot be in `allow`"));
        }
        if network.allow.is_empty() {
            allow.ranges.push(EVERYWHERE);
        }
        let connections = network.connections.unwrap_or(MAX_CONNECTIONS);
        within("connections", connections, "", 1..=MAX_CONNECTIONS)?;
        within("mbit_per_second", network.mbit_per_second.unwrap_or(1), "", 1..=1_000_000)?;
        Ok(Self { enabled: network.enabled, allow, deny, connections })
    }

    /// The entries of `allow` that open private addresses.
    pub fn private_ranges(&self) -> impl Iterator<Item = &Ipv4Net> {
        self.allow.ranges.iter().filter(|it| PRIVATE.iter().any(|private| private.contains(*it)))
    }

    /// Whether a query for the name may leave the host. Queries carry data too, so an allow list binds them.
    pub fn resolves(&self, name: &str) -> bool {
        self.enabled
            && !self.deny.has_name(name)
            && (self.allow.ranges.contains(&EVERYWHERE) || self.allow.has_name(name))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn policy(allow: &[&str], deny: &[&str]) -> Result<Policy, String> {
        let [allow, deny] = [allow, deny].map(|list| list.iter().map(|it| it.to_string()).collect());
        Policy::parse(&Network { allow, deny, ..Network::default() })
    }

    #[test]
    fn names_match_whole_labels_and_deny_wins() {
        let policy = policy(&["Example.COM.", "*.example.org"], &["bad.example.org"]).unwrap();
        let names = [
            "example.com",
            "a.b.example.org",
            "a.example.com",
            "example.org",
            "xexample.org",
            "bad.example.org",
        ];
        assert_eq!(names.map(|name| policy.resolves(name)), [true, true, false, false, false, false]);
    }

    #[test]
    fn only_an_entry_within_a_private_range_opens_it() {
        let policy = policy(&["0.0.0.0/0", "8.0.0.0/5", "10.1.2.3/16", "192.168.0.1"], &[]).unwrap();
        assert_eq!(
            Vec::from_iter(policy.private_ranges().map(Ipv4Net::to_string)),
            ["10.1.0.0/16", "192.168.0.1/32"]
        );
    }

    #[test]
    fn what_is_neither_a_range_nor_a_name_is_refused() {
        for entry in
            ["", "*", "a..b", "1.2.3", "1.2.3.4/33", "::1", "http://a.b", "a } ; flush ruleset", "127.0.0.1"]
        {
            assert!(policy(&[entry], &[]).is_err(), "{entry}");
        }
    }
}
