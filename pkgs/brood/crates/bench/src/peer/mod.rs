//! Firecracker, unjailed, with the kernel, agent, disks and network of a template of brood's.

mod link;
mod vm;

pub use vm::Vm;

use crate::brood::Brood;
use crate::host::{self, ip};
use anyhow::{Context, Result, ensure};
use brood_wire::command::{INTERPRETERS, REHEARSAL};
use brood_wire::net::{GATEWAY, GUEST_MAC, Interface, TAP_MAC};
use brood_wire::zygote::MAX_WORKERS;
use serde_json::json;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use vm::{Origin, Place};

/// Where brood keeps its taps and their filter.
const NAMESPACE: &str = "brood";
/// How many VMs the peer can have at once.
pub const MOST: usize = 101;

pub struct Peer {
    origin: Origin,
    empty_disk: PathBuf,
    mtu: u32,
}

fn mac(bytes: [u8; 6]) -> String {
    bytes.map(|byte| format!("{byte:02x}")).join(":")
}

impl Peer {
    pub fn new(binary: &Path, brood: &Brood) -> Result<Self> {
        let config = brood_config::Config::load(brood_config::DEFAULT_PATH.as_ref())?;
        let template = &brood.template;
        ensure!(template.startup.is_none() && !template.saved, "the template has processes of its own");
        let folder = tempfile::Builder::new().prefix("bench-").tempdir_in(&config.state_dir)?;
        let agent = fs::read(&config.agent)?;
        let initramfs = folder.path().join("initramfs");
        let mut init = cpio::NewcBuilder::new("init")
            .mode(0o100_755)
            .write(File::create(&initramfs)?, agent.len().try_into()?);
        init.write_all(&agent)?;
        cpio::newc::trailer(init.finish()?)?;

        let sample = brood.keep(None, &["true"])?;
        let mtu = sample.run(&["cat", "/sys/class/net/eth0/mtu"])?.0.trim().parse()?;
        let (line, _) = sample.run(&["cat", "/proc/cmdline"])?;
        // It adds its own devices.
        let line: Vec<_> = line.split_whitespace().filter(|word| !word.starts_with("virtio_mmio.")).collect();
        let kernel = template.kernel.as_ref().map_or(&config.kernel, |name| &config.kernels[name]);
        let image = config
            .state_dir
            .join(format!("images/{}.erofs", template.image_id.trim_start_matches("sha256:")));
        let configuration = json!({
            "boot-source": {"kernel_image_path": kernel, "initrd_path": initramfs, "boot_args": line.join(" ")},
            "machine-config": {"vcpu_count": template.vcpus, "mem_size_mib": template.memory_mib},
            "drives": [
                {"drive_id": "image", "path_on_host": image, "is_root_device": false, "is_read_only": true},
                {"drive_id": "disk", "path_on_host": vm::DISK, "is_root_device": false, "is_read_only": false},
            ],
            "network-interfaces": [{"iface_id": "eth0", "guest_mac": mac(GUEST_MAC)}],
            "vsock": {"guest_cid": 3, "uds_path": vm::VSOCK},
            "entropy": {},
            "balloon": {"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true},
        });
        let empty_disk = config.state_dir.join(format!("disks/{}.ext4", template.disk_mib));
        let origin = Origin { binary: binary.canonicalize()?, folder, configuration };
        let peer = Self { origin, empty_disk, mtu };
        peer.make_taps()?;
        peer.make_snapshot().context("cannot make Firecracker's snapshot")?;
        Ok(peer)
    }

    /// Like brood's own and under the same filter, at the end of their range, which a host hardly reaches.
    fn tap(&self, index: usize) -> (String, Interface) {
        let slot = MAX_WORKERS + 128 + u32::try_from(index).expect("there are few");
        (format!("tap{slot}"), Interface { address: (GATEWAY.to_bits() + 1 + slot).into(), mtu: self.mtu })
    }

    fn make_taps(&self) -> Result<()> {
        let commands = (0..MOST).map(|index| self.tap(index)).map(|(name, Interface { address, mtu })| {
            format!(
                "tuntap add {name} mode tap vnet_hdr
                 link set {name} address {} mtu {mtu} txqueuelen 512 up
                 route replace {address}/32 dev {name}
                 neighbour replace {address} lladdr {} dev {name} nud permanent\n",
                mac(TAP_MAC),
                mac(GUEST_MAC),
            )
        });
        ip(&["-n", NAMESPACE], &commands.collect::<String>())
    }

    fn make_snapshot(&self) -> Result<()> {
        let place = self.place_to_boot()?;
        let mut vm = self.beside_taps(|| place.boot_with_api())?;
        // As with brood, the image need not have them.
        INTERPRETERS.iter().for_each(|argv| _ = vm.run(argv));
        vm.run(REHEARSAL)?;
        vm.pause()?;
        let files =
            json!({"snapshot_path": self.origin.file("state"), "mem_file_path": self.origin.file("memory")});
        vm.call("PUT", "/snapshot/create", &files)?;
        brood_wire::files::clone_into(&File::open(vm.disk())?, &File::create(self.origin.file("disk"))?)?;
        rustix::fs::sync();
        Ok(())
    }

    /// All that a restore needs but the process. None of it is timed.
    pub fn place(&self, index: usize) -> Result<Place<'_>> {
        Place::new(&self.origin, self.tap(index), &self.origin.file("disk"))
    }

    pub fn place_to_boot(&self) -> Result<Place<'_>> {
        Place::new(&self.origin, self.tap(0), &self.empty_disk)
    }

    /// Processes that `work` starts find their taps.
    pub fn beside_taps<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        host::in_namespace(NAMESPACE, work)
    }

    /// Restores a VM, and runs a command in it.
    pub fn running(&self, index: usize, argv: &[&str]) -> Result<Vm> {
        let mut vm = self.beside_taps(|| self.place(index)?.restore())?;
        vm.run(argv).map(|_| vm)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let commands: String =
            (0..MOST).map(|index| format!("link delete {}\n", self.tap(index).0)).collect();
        let _ = ip(&["-n", NAMESPACE, "-force"], &commands);
    }
}
