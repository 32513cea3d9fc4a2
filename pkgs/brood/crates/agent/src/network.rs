//! The loopback, and `eth0`: one address, and a default route to the other end of its link.

use crate::etc::Provided;
use anyhow::{Context, Result};
use brood_wire::net::{GATEWAY, Interface};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netdevice::name_to_index, socket_with};
use std::fs::{self, File};
use std::io::{Error, Result as IoResult};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

const LOOPBACK: u32 = 1;
const INET: u8 = 2;
const RTNH_F_ONLINK: u32 = 4;

pub struct Network {
    netlink: OwnedFd,
    eth0: u32,
    current: Option<Interface>,
}

impl Network {
    pub fn open(disk: &File) -> Result<Self> {
        for (name, value) in [
            // Nothing routes it, and an idle guest then sends no frame at all.
            ("ipv6/conf/eth0/disable_ipv6", "1"),
            // As in Docker, any user may ping, and listen on any port.
            ("ipv4/ping_group_range", "0 2147483647"),
            ("ipv4/ip_unprivileged_port_start", "0"),
        ] {
            fs::write(format!("/proc/sys/net/{name}"), value)
                .with_context(|| format!("cannot set {name}"))?;
        }
        let resolver = Provided::open(disk, "resolv.conf")?;
        resolver.fill(&format!("nameserver {GATEWAY}\n")).context("cannot write /etc/resolv.conf")?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let netlink = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        let network = Self { eth0: name_to_index(&netlink, "eth0")?, netlink, current: None };
        network.send(&raise(LOOPBACK, &[])).context("cannot bring up loopback")?;
        Ok(network)
    }

    /// Changes only what differs. The new address comes before the old one goes, so that the route stays.
    pub fn assume(&mut self, new: Interface) -> IoResult<()> {
        let old = self.current.replace(new);
        let mut batch = Vec::new();
        if old.is_none_or(|old| old.mtu != new.mtu) {
            batch.extend(raise(self.eth0, &[(libc::IFLA_MTU, new.mtu.to_ne_bytes())]));
        }
        if old.is_none_or(|old| old.address != new.address) {
            batch.extend(self.address(libc::RTM_NEWADDR, new.address));
            batch.extend(
                old.map_or_else(|| self.default_route(), |old| self.address(libc::RTM_DELADDR, old.address)),
            );
        }
        if batch.is_empty() { Ok(()) } else { self.send(&batch) }
    }

    fn address(&self, action: u16, address: Ipv4Addr) -> Vec<u8> {
        message(action, &[[INET, 32, 0, 0], self.eth0.to_ne_bytes()], &[(libc::IFA_LOCAL, address.octets())])
    }

    fn default_route(&self) -> Vec<u8> {
        let kind = [libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, libc::RT_SCOPE_UNIVERSE, libc::RTN_UNICAST];
        let attributes = [(libc::RTA_GATEWAY, GATEWAY.octets()), (libc::RTA_OIF, self.eth0.to_ne_bytes())];
        message(libc::RTM_NEWROUTE, &[[INET, 0, 0, 0], kind, RTNH_F_ONLINK.to_ne_bytes()], &attributes)
    }

    /// The kernel has acted by the time that the write returns, and answers only with errors.
    fn send(&self, messages: &[u8]) -> IoResult<()> {
        rustix::io::write(&self.netlink, messages)?;
        let mut answer = [0; 20];
        let mut outcome = Ok(());
        while rustix::io::read(&self.netlink, &mut answer).is_ok() {
            let [.., a, b, c, d] = answer;
            outcome = outcome.and(Err(Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d]))));
        }
        outcome
    }
}

fn raise(index: u32, attributes: &[(u16, [u8; 4])]) -> Vec<u8> {
    let up = libc::IFF_UP.to_ne_bytes();
    message(libc::RTM_SETLINK, &[[0; 4], index.to_ne_bytes(), up, up], attributes)
}

/// All that we send is made of 32-bit words.
fn message(kind: u16, head: &[[u8; 4]], attributes: &[(u16, [u8; 4])]) -> Vec<u8> {
    let flags = match kind {
        libc::RTM_NEWADDR | libc::RTM_NEWROUTE => {
            libc::NLM_F_REQUEST | libc::NLM_F_CREATE | libc::NLM_F_REPLACE
        }
        _ => libc::NLM_F_REQUEST,
    };
    let length = 16 + 4 * head.len() + 8 * attributes.len();
    let mut bytes =
        [&length.to_le_bytes()[..4], &kind.to_le_bytes(), &flags.to_le_bytes()[..2], &[0; 8]].concat();
    bytes.extend(head.as_flattened());
    for (kind, value) in attributes {
        bytes.extend([&8u16.to_le_bytes()[..], &kind.to_le_bytes(), value].concat());
    }
    bytes
}
