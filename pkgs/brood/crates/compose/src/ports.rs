//! A service's `ports`.

use crate::field::Field;
use brood_api::PublishedPort;
use brood_api::limits::MAX_PORTS;
use std::net::IpAddr;
use std::ops::RangeInclusive;

pub fn read(list: &Field) -> Vec<PublishedPort> {
    let mut ports = Vec::new();
    for item in list.list() {
        let found = if item.value.is_object() { long(&item) } else { item.parse(short) };
        for port in found.unwrap_or_default() {
            if !ports.contains(&port) {
                ports.push(port);
            }
        }
        if ports.len() > MAX_PORTS {
            list.refuse(&format!("a service has at most {MAX_PORTS}"));
            break;
        }
    }
    ports
}

/// `[[ADDRESS:]HOST:]PORT[/PROTOCOL]`.
fn short(text: &str) -> Result<Vec<PublishedPort>, String> {
    let (rest, protocol) = text.split_once('/').unwrap_or((text, ""));
    let mut parts = rest.rsplitn(3, ':');
    let [target, published, address] = std::array::from_fn(|_| parts.next().unwrap_or_default());
    expand(address, published, target, protocol)
}

fn long(item: &Field) -> Option<Vec<PublishedPort>> {
    let [mut address, mut published, mut target, mut protocol] = [const { String::new() }; 4];
    for (key, field) in item.keys() {
        match key {
            "host_ip" => address = field.text().unwrap_or_default(),
            "published" => published = field.text().unwrap_or_default(),
            "target" => target = field.text().unwrap_or_default(),
            "protocol" => protocol = field.text().unwrap_or_default(),
            // They are remarks, or matter only to a swarm.
            "name" | "app_protocol" | "mode" => {}
            _ => field.unsupported(),
        }
    }
    item.check(if target.is_empty() {
        Err("it needs a target".into())
    } else {
        expand(&address, &published, &target, &protocol)
    })
}

fn expand(
    address: &str,
    published: &str,
    target: &str,
    protocol: &str,
) -> Result<Vec<PublishedPort>, String> {
    if !protocol.is_empty() && !protocol.eq_ignore_ascii_case("tcp") {
        return Err(format!("{protocol} is not supported, only tcp"));
    }
    let host_address = match address.trim_start_matches('[').trim_end_matches(']') {
        "" | "0.0.0.0" => None,
        bare => {
            Some(bare.parse::<IpAddr>().map_err(|_| format!("{address:?} is not an IP address"))?.to_string())
        }
    };
    let targets = range(target)?;
    let hosts = (!["", "0"].contains(&published)).then(|| range(published)).transpose()?;
    if targets.len() > MAX_PORTS {
        return Err(format!("a service has at most {MAX_PORTS} ports"));
    }
    if hosts.as_ref().is_some_and(|hosts| hosts.len() != targets.len()) {
        return Err(format!("{published} and {target} are not the same number of ports"));
    }
    let hosts = hosts.into_iter().flatten().chain(std::iter::repeat(0));
    let publish = |(port, host_port)| PublishedPort { port, host_port, host_address: host_address.clone() };
    Ok(targets.zip(hosts).map(publish).collect())
}

fn range(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(format!("{text:?} is not a port from 1 to 65535, or a range of them")),
    }
}
