//! Works out the addresses that a guest may reach, from its policy and the names that it has resolved.

use brood_api::Network;
use brood_api::policy::{PRIVATE, Policy, UNREACHABLE};
use brood_wire::net::Learned;
use ipnet::Ipv4Net;
use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::sync::LazyLock;

/// What the filter needs to know of a policy.
#[derive(Clone, Debug, PartialEq)]
pub struct Reach {
    /// In order, with gaps between them.
    spans: Vec<Span>,
    /// What the spans would be if the guest had resolved no name.
    listed: Vec<Span>,
    /// The addresses at which the two differ.
    pub named: BTreeSet<Ipv4Addr>,
    pub connections: u32,
}

/// From the first address to just past the last.
type Span = (u64, u64);

pub static DEFAULT: LazyLock<Reach> =
    LazyLock::new(|| Reach::new(&Policy::parse(&Network::default()).expect("the default is valid"), &[]));

impl Reach {
    pub fn new(policy: &Policy, learned: &[Learned]) -> Self {
        let spans = open_spans(policy, learned);
        let listed = open_spans(policy, &[]);
        let addresses = learned.iter().map(|it| it.address);
        let named = addresses.filter(|&it| holds(&spans, it) != holds(&listed, it)).collect();
        Self { spans, listed, named, connections: policy.connections }
    }

    pub fn contains(&self, address: Ipv4Addr) -> bool {
        holds(&self.spans, address)
    }

    /// Whether the lists open all of the range or none of it, with names left aside. `None` if they open a part.
    pub fn lists_range(&self, first: Ipv4Addr, last: Ipv4Addr) -> Option<bool> {
        let first = u64::from(first.to_bits());
        let last = u64::from(last.to_bits());
        match self.listed.get(self.listed.partition_point(|it| it.1 <= first)) {
            Some(&(start, end)) if start <= first && last < end => Some(true),
            Some(&(start, _)) if start <= last => None,
            _ => Some(false),
        }
    }

    pub fn has_lists_of(&self, other: &Self) -> bool {
        self.listed == other.listed
    }

    pub fn has_addresses_of(&self, other: &Self) -> bool {
        self.has_lists_of(other) && self.named == other.named
    }

    pub fn covers(&self, other: &Self) -> bool {
        without(other.spans.clone(), self.spans.iter().copied()).is_empty()
    }

    /// The first and last address of each stretch.
    pub fn ranges(&self) -> impl Iterator<Item = [Ipv4Addr; 2]> {
        let address = |bits: u64| Ipv4Addr::from_bits(bits.try_into().expect("spans are of addresses"));
        self.spans.iter().map(move |&(start, end)| [start, end - 1].map(address))
    }
}

fn open_spans(policy: &Policy, learned: &[Learned]) -> Vec<Span> {
    if !policy.enabled {
        return Vec::new();
    }
    let [allowed, denied] = [&policy.allow, &policy.deny].map(|list| {
        let named = learned.iter().filter(|it| list.has_name(&it.name)).map(|it| it.address.into());
        merged(list.ranges.iter().copied().chain(named).map(span))
    });
    let public = without(allowed, PRIVATE.map(span));
    let open = merged(public.into_iter().chain(policy.private_ranges().copied().map(span)));
    without(open, denied.into_iter().chain(UNREACHABLE.map(span)))
}

fn holds(spans: &[Span], address: Ipv4Addr) -> bool {
    let address = address.to_bits().into();
    spans.get(spans.partition_point(|it| it.1 <= address)).is_some_and(|it| it.0 <= address)
}

fn span(range: Ipv4Net) -> Span {
    (range.network().to_bits().into(), u64::from(range.broadcast().to_bits()) + 1)
}

fn merged(spans: impl IntoIterator<Item = Span>) -> Vec<Span> {
    let mut spans = Vec::from_iter(spans);
    spans.sort_unstable();
    spans.dedup_by(|next, kept| {
        let touches = next.0 <= kept.1;
        if touches {
            kept.1 = kept.1.max(next.1);
        }
        touches
    });
    spans
}

fn without(spans: Vec<Span>, holes: impl IntoIterator<Item = Span>) -> Vec<Span> {
    let holes = merged(holes);
    let mut left = Vec::new();
    for (mut start, end) in spans {
        for hole in holes[holes.partition_point(|it| it.1 <= start)..].iter().take_while(|it| it.0 < end) {
            left.push((start, hole.0));
            start = hole.1;
        }
        left.push((start, end));
    }
    left.retain(|(start, end)| start < end);
    left
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_tape::{Tape, property};

    const NAMES: [&str; 3] = ["a.test", "b.test", "c.a.test"];

    fn address(tape: &mut Tape) -> Ipv4Addr {
        let [a, b] = tape.pick(&[[203, 0], [10, 0], [9, 255], [192, 168], [198, 18], [127, 0], [255, 255]]);
        Ipv4Addr::new(a, b, tape.pick(&[0, 255]), tape.pick(&[0, 1, 2, 255]))
    }

    fn entries(tape: &mut Tape) -> Vec<String> {
        let entry = |tape: &mut Tape| match tape.below(4) {
            0 => tape.pick(&NAMES).to_owned(),
            1 => "*.a.test".to_owned(),
            _ => format!("{}/{}", address(tape), tape.pick(&[32, 31, 24, 16, 8, 6, 0])),
        };
        (0..tape.below(4)).map(|_| entry(tape)).collect()
    }

    #[test]
    fn an_address_is_reached_just_when_the_manual_says_so() {
        property(5000, |tape| {
            let allow = entries(tape);
            let deny = entries(tape);
            let network = Network { enabled: !tape.one_in(10), allow, deny, ..Network::default() };
            let Ok(policy) = Policy::parse(&network) else { return false };
            let learned = Vec::from_iter(
                (0..tape.below(6))
                    .map(|_| Learned { name: tape.pick(&NAMES).into(), address: address(tape) }),
            );
            let reach = Reach::new(&policy, &learned);
            let to = address(tape);
            let within = |ranges: &[Ipv4Net]| ranges.iter().any(|range| range.contains(&to));
            let [allowed, denied] = [&policy.allow, &policy.deny].map(|list| {
                within(&list.ranges) || learned.iter().any(|it| it.address == to && list.has_name(&it.name))
            });
            let opened =
                if within(&PRIVATE) { policy.private_ranges().any(|it| it.contains(&to)) } else { allowed };
            assert_eq!(reach.contains(to), policy.enabled && opened && !denied && !within(&UNREACHABLE));
            assert_eq!(reach.named.contains(&to), reach.lists_range(to, to) != Some(reach.contains(to)));
            assert!(reach.spans.is_sorted_by(|before, after| before.1 < after.0));
            assert!(!DEFAULT.covers(&reach) || !reach.contains(to) || DEFAULT.contains(to));
            reach.contains(to)
        });
    }
}
