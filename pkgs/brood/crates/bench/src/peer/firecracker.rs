//! What the peers of all templates share: the program, and its taps.

use crate::brood::Brood;
use crate::host::ip;
use anyhow::Result;
use brood_wire::net::{GATEWAY, GUEST_MAC, Interface, TAP_MAC};
use brood_wire::zygote::MAX_WORKERS;
use std::path::{Path, PathBuf};

/// Where brood keeps its taps and their filter.
pub const NAMESPACE: &str = "brood";
/// How many VMs the peer can have at once.
pub const MOST: usize = 101;

/// Its taps are removed when it is dropped.
pub struct Firecracker {
    pub binary: PathBuf,
    mtu: u32,
}

pub struct Tap {
    pub name: String,
    /// The guest's end.
    pub interface: Interface,
}

pub fn mac(bytes: [u8; 6]) -> String {
    bytes.map(|byte| format!("{byte:02x}")).join(":")
}

impl Firecracker {
    pub fn new(binary: &Path, brood: &Brood) -> Result<Self> {
        let mtu = brood.output_of(&["cat", "/sys/class/net/eth0/mtu"])?.trim().parse()?;
        let firecracker = Self { binary: binary.canonicalize()?, mtu };
        firecracker.make_taps()?;
        Ok(firecracker)
    }

    /// Like brood's own and under the same filter, at the end of their range, which a host hardly reaches.
    pub fn tap(&self, index: usize) -> Tap {
        let slot = MAX_WORKERS + 128 + u32::try_from(index).expect("there are few");
        let address = (GATEWAY.to_bits() + 1 + slot).into();
        Tap { name: format!("tap{slot}"), interface: Interface { address, mtu: self.mtu } }
    }

    fn make_taps(&self) -> Result<()> {
        let tap_mac = mac(TAP_MAC);
        let guest_mac = mac(GUEST_MAC);
        let mut commands = String::new();
        for index in 0..MOST {
            let Tap { name, interface: Interface { address, mtu } } = self.tap(index);
            commands += &format!(
                "tuntap add {name} mode tap vnet_hdr
                 link set {name} address {tap_mac} mtu {mtu} txqueuelen 512 up
                 route replace {address}/32 dev {name}
                 neighbour replace {address} lladdr {guest_mac} dev {name} nud permanent\n"
            );
        }
        ip(&["-n", NAMESPACE], &commands)
    }
}

impl Drop for Firecracker {
    fn drop(&mut self) {
        let commands: String =
            (0..MOST).map(|index| format!("link delete {}\n", self.tap(index).name)).collect();
        let _ = ip(&["-n", NAMESPACE, "-force"], &commands);
    }
}
