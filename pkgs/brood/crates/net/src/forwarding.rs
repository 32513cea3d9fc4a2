//! Makes the host forward guests' traffic, and no more of its other traffic than it would without us.
//!
//! Linux forwards a packet if the interface that it came in on has forwarding on. Replies to guests can come in on
//! any, so all need it. We give them the value [`OURS`], which counts as on, and drop what else comes in on those.
//! `net.ipv4.ip_forward` is left alone. Whoever turns that on, before or after us, gives every interface a 1, and
//! the host routes. So the kernel itself remembers who wanted what. IPv6 is not touched, since guests have none.

use crate::layout::TABLE;
use anyhow::{Context, Result};
use std::fmt::Write;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

const SETTINGS: &str = "/proc/sys/net/ipv4/conf";
const LINKS: &str = "/sys/class/net";
const OFF: &str = "0";
const OURS: &str = "2";

/// What the host does for itself. Interfaces are given by their index.
#[derive(Debug, PartialEq)]
pub enum Routing {
    Everything,
    Only { from: Vec<u32>, bridges: Vec<u32> },
}

impl Routing {
    pub fn of_host() -> Result<Self> {
        Self::read(SETTINGS.as_ref(), LINKS.as_ref()).context("cannot read which interfaces forward")
    }

    fn read(settings: &Path, links: &Path) -> Result<Self> {
        if is_on(&settings.join("all/forwarding"))? {
            return Ok(Self::Everything);
        }
        let mut from = Vec::new();
        let mut bridges = Vec::new();
        for entry in std::fs::read_dir(settings)? {
            let name = entry?.file_name();
            let link = links.join(&name);
            let Some(index) = read(&link.join("ifindex"))? else { continue };
            let value = read(&settings.join(&name).join("forwarding"))?;
            if value.is_some_and(|it| it != OFF && it != OURS) {
                from.push(index.parse()?);
            }
            if link.join("bridge").exists() {
                bridges.push(index.parse()?);
            }
        }
        Ok(Self::Only { from, bridges })
    }

    /// Replaces the chain that holds the host to this. It lets no guest out, and needs no other rule of ours.
    pub fn rules(&self) -> String {
        let chain = format!("ip {TABLE} others");
        let mut script = format!(
            "add table ip {TABLE}\nadd chain {chain} {{ type filter hook forward priority filter; }}\n\
             flush chain {chain}\n"
        );
        let Self::Only { from, bridges } = self else { return script };
        for index in from {
            let _ = writeln!(script, "add rule {chain} iif {index} accept");
        }
        // With br_netfilter, frames that only cross a bridge come here too.
        for index in bridges {
            let _ = writeln!(script, "add rule {chain} iif {index} oif {index} accept");
        }
        script + &format!("add rule {chain} iifname != \"brood0\" oifname != \"brood0\" drop\n")
    }
}

/// The [rules](Routing::rules) must be in force first.
pub fn turn_on() -> Result<()> {
    turn_on_in(SETTINGS.as_ref()).context("cannot turn on forwarding")
}

fn turn_on_in(settings: &Path) -> Result<()> {
    // First, because an interface that is made meanwhile copies it.
    turn_on_one(&settings.join("default/forwarding"))?;
    for entry in std::fs::read_dir(settings)? {
        let entry = entry?;
        if entry.file_name() != "all" {
            turn_on_one(&entry.path().join("forwarding"))?;
        }
    }
    Ok(())
}

fn turn_on_one(setting: &Path) -> Result<()> {
    if read(setting)?.as_deref() != Some(OFF) {
        return Ok(());
    }
    match std::fs::write(setting, OURS) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome.with_context(|| format!("cannot write {}", setting.display())),
    }
}

/// Turning `net.ipv4.ip_forward` off does this to every interface.
pub fn was_turned_off() -> Result<bool> {
    let setting = PathBuf::from_iter([SETTINGS, "brood0", "forwarding"]);
    Ok(read(&setting)?.as_deref() == Some(OFF))
}

fn is_on(setting: &Path) -> Result<bool> {
    Ok(read(setting)?.is_some_and(|it| it != OFF))
}

/// `None` if its interface has gone. For one that is going, sysfs says `EINVAL` or `ENODEV`.
fn read(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim().to_owned())),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINVAL | libc::ENODEV)) => {
            Ok(None)
        }
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tempfile::TempDir;

    /// One folder stands in for both of the kernel's. The interfaces have the indices 1 and 2.
    fn host(values: [&str; 4]) -> TempDir {
        let host = tempfile::tempdir().unwrap();
        for (name, value) in ["all", "default", "eth0", "br0"].into_iter().zip(values) {
            std::fs::create_dir(host.path().join(name)).unwrap();
            std::fs::write(host.path().join(name).join("forwarding"), format!("{value}\n")).unwrap();
        }
        std::fs::write(host.path().join("eth0/ifindex"), "1\n").unwrap();
        std::fs::write(host.path().join("br0/ifindex"), "2\n").unwrap();
        std::fs::create_dir(host.path().join("br0/bridge")).unwrap();
        host
    }

    #[test]
    fn turning_it_on_leaves_what_the_host_wanted_readable() {
        for (values, wanted) in [
            (["0", "0", "0", "0"], Routing::Only { from: vec![], bridges: vec![2] }),
            (["0", "0", "1", "0"], Routing::Only { from: vec![1], bridges: vec![2] }),
            (["1", "1", "1", "1"], Routing::Everything),
        ] {
            let host = host(values);
            let folder = host.path();
            turn_on_in(folder).unwrap();
            assert_eq!(Routing::read(folder, folder).unwrap(), wanted);
            for name in ["default", "eth0", "br0"] {
                assert!(is_on(&folder.join(name).join("forwarding")).unwrap());
            }
        }
    }

    #[test]
    fn only_a_host_that_does_not_route_has_packets_dropped() {
        assert!(!Routing::Everything.rules().contains("add rule"));
        let script = Routing::Only { from: vec![1], bridges: vec![2] }.rules();
        let rules = script.lines().filter_map(|line| line.strip_prefix("add rule ip brood-net others "));
        let last = r#"iifname != "brood0" oifname != "brood0" drop"#;
        assert_eq!(Vec::from_iter(rules), ["iif 1 accept", "iif 2 oif 2 accept", last]);
    }
}
