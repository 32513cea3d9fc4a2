//! Makes the guests' namespace and joins it to the host. It leaves a finished one alone.

use crate::forwarding::{self, Routing};
use crate::layout::{
    HOST_ADDRESS, LINK_MTU, NAMESPACE, PRIVATE_MARK, UPLINK_ADDRESS, in_namespace, interfaces,
};
use crate::rules;
use crate::tools::{ask_ip, ip, nft};
use anyhow::{Context, Result};
use brood_wire::net::GATEWAY;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

/// Stated, because udev would replace a random one.
const HOST_MAC: &str = "02:b0:0d:00:01:01";
/// The namespace sends to this, and nothing has it. `nftables/uplink.nft` says why.
const NOBODYS_MAC: &str = "02:b0:0d:00:01:ff";
const FORWARDING: &str = "ipv4/ip_forward";

/// A new namespace copies these from the host, which may have any value.
const EACH_INTERFACE: [(&str, &str); 8] = [
    ("rp_filter", "1"),
    ("accept_local", "0"),
    ("accept_redirects", "0"),
    ("accept_source_route", "0"),
    ("arp_ignore", "0"),
    ("proxy_arp", "0"),
    ("route_localnet", "0"),
    ("send_redirects", "0"),
];

pub fn prepare() -> Result<()> {
    join_parents_mounts().context("cannot enter systemd's mount namespace")?;
    match rustix::fs::statfs(NAMESPACE) {
        Ok(found) if found.f_type == libc::NSFS_MAGIC => {}
        found => {
            // An interrupted `ip` leaves a plain file.
            let remove_old = if found.is_ok() { "netns delete brood\n" } else { "" };
            ip(&format!("{remove_old}netns add brood\n"))
                .context("cannot make the guests' network namespace")?;
        }
    }
    // Forwarding is turned on last, so it marks the work as finished.
    if !in_namespace(|| Ok(has_interface("uplink")? && is_on(FORWARDING)?))? {
        build().context("cannot set up the guests' network namespace")?;
    }
    in_namespace(route_private_networks).context("cannot set up routing for private networks")?;
    nft(&rules::signed("ip", &Routing::of_host()?.rules())).context("cannot confine forwarding to guests")?;
    forwarding::turn_on()
}

/// systemd gives even a privileged command of a sandboxed unit a mount namespace, and ours would end with it.
fn join_parents_mounts() -> Result<()> {
    let mounts = File::open(format!("/proc/{}/ns/mnt", std::os::unix::process::parent_id()))?;
    Ok(move_into_link_name_space(mounts.as_fd(), Some(LinkNameSpaceType::Mount))?)
}

fn build() -> Result<()> {
    in_namespace(set_sysctls)?;
    let remove_old = if has_interface("brood0")? { "link delete brood0\n" } else { "" };
    ip(&format!(
        "{remove_old}\
         link add brood0 address {HOST_MAC} mtu {LINK_MTU} type veth peer name uplink mtu {LINK_MTU} netns brood
         address add {HOST_ADDRESS}/30 dev brood0
         link set brood0 up\n"
    ))?;
    in_namespace(|| {
        // The rules keep guests from each other even while the namespace has no filter.
        ip(&format!(
            "link set lo up
             address replace {GATEWAY}/32 dev lo
             address add {UPLINK_ADDRESS}/30 dev uplink
             link set uplink up
             neighbour replace {HOST_ADDRESS} lladdr {NOBODYS_MAC} dev uplink nud permanent
             route replace default via {HOST_ADDRESS}
             rule flush
             rule add priority 1 iif uplink lookup main
             rule add priority 2 iif lo lookup main
             rule add priority 3 to {GATEWAY}/16 prohibit
             rule add priority 4 lookup main\n"
        ))?;
        set(FORWARDING, "1")
    })
}

/// Apart from `build`, because a namespace with running guests may be from a release that had none.
fn route_private_networks() -> Result<()> {
    let rule = format!("priority 2 fwmark {PRIVATE_MARK} lookup main");
    if ask_ip(&format!("rule list {rule}\n"))?.is_empty() {
        ip(&format!("rule add {rule}\n"))?;
    }
    // `rp_filter` looks up the way back, which is prohibited too without the mark.
    set("ipv4/conf/all/src_valid_mark", "1")
}

fn set_sysctls() -> Result<()> {
    set(FORWARDING, "0")?;
    for scope in ["all", "default"] {
        for (name, value) in EACH_INTERFACE {
            set(&format!("ipv4/conf/{scope}/{name}"), value)?;
        }
        if Path::new("/proc/sys/net/ipv6").exists() {
            set(&format!("ipv6/conf/{scope}/disable_ipv6"), "1")?;
        }
    }
    // Every refusal is to be heard, not only one each second.
    set("ipv4/icmp_ratemask", "0")?;
    // So that binding port 53 takes no capability.
    set("ipv4/ip_unprivileged_port_start", "0")
}

fn has_interface(name: &str) -> Result<bool> {
    Ok(interfaces()?.iter().any(|it| it == name))
}

fn is_on(sysctl: &str) -> Result<bool> {
    let path = format!("/proc/sys/net/{sysctl}");
    Ok(std::fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?.trim() != "0")
}

fn set(sysctl: &str, value: &str) -> Result<()> {
    let path = format!("/proc/sys/net/{sysctl}");
    std::fs::write(&path, value).with_context(|| format!("cannot write {value} to {path}"))
}
