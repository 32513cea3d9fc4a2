//! Firecracker, unjailed, with the kernel, agent, disks and network of a template of brood's.

mod firecracker;
mod link;
mod snapshot;
mod vm;

pub use firecracker::{Firecracker, MOST};
pub use snapshot::Snapshot;
pub use vm::Vm;

use crate::brood::Brood;
use crate::host;
use anyhow::{Context, Result};
use brood_config::Config;
use brood_wire::command::{INTERPRETERS, REHEARSAL};
use brood_wire::files::clone_into;
use brood_wire::net::GUEST_MAC;
use serde_json::{Value, json};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tempfile::TempDir;
use vm::Place;

/// The tap of a VM that boots.
const BOOT_TAP: usize = 0;

pub struct Peer {
    firecracker: Arc<Firecracker>,
    /// The routes of its API that describe a guest before a boot, each with its body.
    settings: Vec<(&'static str, Value)>,
    empty_disk: PathBuf,
    snapshot: Snapshot,
    /// It lies on the file system of brood's state, so that disks are cloned in the same way.
    folder: TempDir,
}

impl Peer {
    /// `prepare` has the guest just before its snapshot.
    pub fn new(
        firecracker: Arc<Firecracker>,
        brood: &Brood,
        prepare: fn(&mut Vm) -> Result<()>,
    ) -> Result<Self> {
        let config = Config::load(brood_config::DEFAULT_PATH.as_ref())?;
        let folder = tempfile::Builder::new().prefix("bench-").tempdir_in(&config.state_dir)?;
        let initramfs = folder.path().join("initramfs");
        write_initramfs(&config.agent, &initramfs)?;
        let peer = Self {
            settings: settings(&config, brood, &initramfs, &firecracker.tap(BOOT_TAP).name)?,
            firecracker,
            empty_disk: config.state_dir.join(format!("disks/{}.ext4", brood.template.disk_mib)),
            snapshot: Snapshot::empty_in(folder.path())?,
            folder,
        };
        peer.make_snapshot(prepare).context("cannot make Firecracker's snapshot")?;
        // The first clone pays for what later ones find in the host's caches.
        peer.running(0, REHEARSAL)?;
        Ok(peer)
    }

    fn make_snapshot(&self, prepare: fn(&mut Vm) -> Result<()>) -> Result<()> {
        let mut vm = self.ready_to_boot()?.boot()?;
        for argv in INTERPRETERS {
            // As with brood, the image need not have them.
            let _ = vm.run(argv);
        }
        vm.run(REHEARSAL)?;
        prepare(&mut vm)?;
        vm.pause()?;
        vm.save_whole(&self.snapshot)?;
        clone_into(&File::open(vm.disk())?, &File::create(self.saved_disk())?)?;
        rustix::fs::sync();
        Ok(())
    }

    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// The disk that goes with the snapshot.
    fn saved_disk(&self) -> PathBuf {
        self.folder.path().join("disk")
    }

    /// Processes that `work` starts find their taps.
    pub fn beside_taps<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        host::in_namespace(firecracker::NAMESPACE, work)
    }

    /// All that a restore needs but the process. VMs that exist at once need different taps.
    pub fn place(&self, tap: usize) -> Result<Place> {
        self.place_with(tap, Some(&self.saved_disk()))
    }

    fn place_with(&self, tap: usize, disk: Option<&Path>) -> Result<Place> {
        Place::new(&self.firecracker.binary, self.folder.path(), self.firecracker.tap(tap), disk)
    }

    /// A process that waits for a snapshot.
    pub fn spawned(&self, tap: usize) -> Result<Vm> {
        self.beside_taps(|| self.place(tap)?.spawn())
    }

    /// The same for a fork, whose disk is not there yet.
    pub fn spawned_with_no_disk(&self, tap: usize) -> Result<Vm> {
        self.beside_taps(|| self.place_with(tap, None)?.spawn())
    }

    /// A process that has all the settings of its guest.
    pub fn ready_to_boot(&self) -> Result<Vm> {
        let vm = self.beside_taps(|| self.place_with(BOOT_TAP, Some(&self.empty_disk))?.spawn())?;
        for (route, body) in &self.settings {
            vm.call("PUT", route, body)?;
        }
        Ok(vm)
    }

    /// Restores a VM, and runs a command in it.
    pub fn running(&self, tap: usize, argv: &[&str]) -> Result<Vm> {
        let mut vm = self.spawned(tap)?.restore(&self.snapshot)?;
        vm.run(argv)?;
        Ok(vm)
    }

    /// What a hot member is to brood: restored, with its own identity, rehearsed and running, with a child forked.
    pub fn member(&self, tap: usize) -> Result<Vm> {
        let mut vm = self.running(tap, REHEARSAL)?;
        vm.fork_ahead()?;
        Ok(vm)
    }
}

fn write_initramfs(agent: &Path, initramfs: &Path) -> Result<()> {
    let agent = fs::read(agent)?;
    let entry = cpio::NewcBuilder::new("init").mode(0o100_755);
    let mut init = entry.write(File::create(initramfs)?, agent.len().try_into()?);
    init.write_all(&agent)?;
    cpio::newc::trailer(init.finish()?)?;
    Ok(())
}

fn settings(
    config: &Config,
    brood: &Brood,
    initramfs: &Path,
    tap: &str,
) -> Result<Vec<(&'static str, Value)>> {
    let template = &brood.template;
    let kernel = template.kernel.as_ref().map_or(&config.kernel, |name| &config.kernels[name]);
    let command_line = brood.output_of(&["cat", "/proc/cmdline"])?;
    // Firecracker adds its own devices.
    let words: Vec<_> =
        command_line.split_whitespace().filter(|word| !word.starts_with("virtio_mmio.")).collect();
    let image_id = template.image_id.trim_start_matches("sha256:");
    let image = config.state_dir.join(format!("images/{image_id}.erofs"));

    let boot = json!({"kernel_image_path": kernel, "initrd_path": initramfs, "boot_args": words.join(" ")});
    // Its snapshot remembers the huge pages.
    let machine = json!({"vcpu_count": template.vcpus, "mem_size_mib": template.memory_mib, "huge_pages": "Transparent"});
    let root =
        json!({"drive_id": "image", "path_on_host": image, "is_root_device": false, "is_read_only": true});
    let disk =
        json!({"drive_id": "disk", "path_on_host": vm::DISK, "is_root_device": false, "is_read_only": false});
    let network = json!({"iface_id": "eth0", "guest_mac": firecracker::mac(GUEST_MAC), "host_dev_name": tap});
    Ok(vec![
        ("/boot-source", boot),
        ("/machine-config", machine),
        ("/drives/image", root),
        ("/drives/disk", disk),
        ("/network-interfaces/eth0", network),
        ("/vsock", json!({"guest_cid": 3, "uds_path": vm::VSOCK})),
        ("/entropy", json!({})),
        ("/balloon", json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true})),
    ])
}
