//! One VM's life, from blank to snapshot.

use crate::bus::Bus;
use crate::config::Config;
use crate::error::KvmUnusable;
use crate::memory::{self, Memory};
use crate::saves::{ChangeFiles, Saves};
use crate::snapshot::{Header, Likeness, Section, Sections};
use crate::throttle::{Throttle, Traffic};
use crate::vcpu::Vcpus;
use crate::virtio::{self, Port, vsock::Link};
use crate::working_set::{Chores, Recorder, WorkingSet};
use crate::{arch, lock, private_pages, thread};
use anyhow::{Context, Result, ensure};
use brood_memory::SavedMemory;
use kvm_ioctls::{Kvm, VmFd};
use serde_bytes::ByteBuf;
use std::fs::File;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

pub type ConsoleReader = Box<dyn Fn(&dyn Fn(&[u8])) + Send + Sync>;

pub struct Disks {
    /// Read-only.
    pub image: File,
    pub disk: File,
}

/// The owner's notes, which have a version of their own inside.
impl Section for ByteBuf {
    const VERSION: u32 = 1;
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    Blank,
    /// Loading failed part of the way.
    Broken,
    Paused,
    Running,
}

/// A process has one VM, and its threads, memory and devices last as long as the process.
pub struct Vm {
    fd: &'static VmFd,
    host: arch::Host,
    header: Header,
    memory: &'static Memory,
    saves: Saves,
    working_set: WorkingSet,
    /// What is left of mapping the working set.
    chores: Chores,
    /// Only a VM that was made to record its pages has one.
    recorder: Option<Recorder>,
    bus: &'static Bus,
    vcpus: Vcpus,
    state: State,
}

impl Vm {
    /// Makes all that does not depend on what the VM will run: KVM objects, devices and threads. `page_map` is this
    /// process's `/proc/self/pagemap`.
    pub fn new(kvm: OwnedFd, page_map: File, config: &Config) -> Result<Self> {
        // SAFETY: ownership of an open descriptor passes to `Kvm`.
        let kvm = unsafe { Kvm::from_raw_fd(kvm.into_raw_fd()) };
        let fd = arch::create_vm(&kvm).context(KvmUnusable::new("KVM cannot create a VM"))?;
        let fd: &'static VmFd = Box::leak(Box::new(fd));
        // Memory first: for a few ticks after the bus has added an ioeventfd, changing a slot waits for a grace period.
        let memory = memory::create(fd, config.memory_mib)?;
        let host = arch::Host::probe(&kvm)?;
        let vcpus =
            host.create_machine(fd, config.vcpus).context(KvmUnusable::new("KVM cannot create the vCPUs"))?;
        let bus = Bus::new(fd, memory, config).context("cannot create the devices")?;
        let bus: &'static Bus = Box::leak(Box::new(bus));
        let flusher = thread::start("flush".into(), || bus.serve_flushes())?;
        thread::start("io".into(), move || bus.serve_queues(flusher.thread()))?;
        thread::start("net".into(), || bus.net.serve())?;
        let header = host.header(config.vcpus, config.memory_mib);
        let vcpus = Vcpus::start(vcpus, bus)?;
        Ok(Self {
            fd,
            host,
            header,
            memory,
            saves: Saves::new(page_map),
            working_set: WorkingSet::default(),
            chores: Chores::default(),
            recorder: config.records_pages.then(Recorder::default),
            bus,
            vcpus,
            state: State::Blank,
        })
    }

    fn expect(&self, state: State) -> Result<()> {
        ensure!(self.state == state, "the VM is {:?}, not {state:?}", self.state);
        Ok(())
    }

    fn begin_loading(&mut self, disks: Disks) -> Result<()> {
        self.expect(State::Blank)?;
        self.state = State::Broken;
        self.bus.image.with_device(|block| block.attach(disks.image))?;
        self.bus.disk.with_device(|block| block.attach(disks.disk))
    }

    /// Loads an uncompressed ELF kernel and its initramfs, and leaves the VM paused at the entry.
    pub fn boot(&mut self, mut kernel: File, mut initramfs: File, disks: Disks) -> Result<()> {
        self.begin_loading(disks)?;
        memory::prefer_huge_pages(self.memory);
        let command_line = self.bus.kernel_command_line();
        let entry =
            arch::load_linux(self.memory, &mut kernel, &mut initramfs, &command_line, self.header.vcpus)?;
        let vcpus = self.vcpus.fds();
        vcpus.iter().try_for_each(|vcpu| arch::enable_fast_strings(&**vcpu))?;
        arch::enter_long_mode(self.memory, &vcpus[0], entry)?;
        self.state = State::Paused;
        Ok(())
    }

    /// Loads a snapshot, leaves the VM paused, and returns its notes. `disks` and the volumes, which are added first,
    /// must hold what they held when it was taken.
    pub fn restore(
        &mut self,
        state: &File,
        memory: SavedMemory,
        disks: Disks,
        likeness: Likeness,
    ) -> Result<Vec<u8>> {
        self.begin_loading(disks)?;
        let sections = Sections::read(state, &self.host.most_restorable(&self.header), likeness)?;
        self.saves.load(self.memory, memory)?;
        if let Some(recorder) = &mut self.recorder {
            memory::avoid_huge_pages(self.memory);
            *recorder = Recorder::new(private_pages::find(self.saves.page_map(), self.memory)?);
        }
        let vcpus = self.vcpus.fds();
        self.host.restore(self.fd, &vcpus, self.bus.io_apic, &sections)?;
        let mut chores = self.working_set.chores_at_start(&self.saves.pages_in_files());
        while !chores.is_empty() {
            chores.do_batch(self.memory, &vcpus[0]);
        }
        // Last, because devices raise their pending interrupts into the restored irqchip.
        self.bus.restore(&sections)?;
        self.state = State::Paused;
        Ok(sections.get::<ByteBuf>("notes")?.into_vec())
    }

    /// Writes a paused VM into two empty files. Syncing and naming them is up to the caller.
    pub fn snapshot(&self, state: &File, memory: &File, notes: Vec<u8>) -> Result<()> {
        self.write_state(state, notes)?;
        self.saves.save_whole(self.memory, memory).context("cannot write the snapshot's memory")
    }

    /// Like [`Self::snapshot`], but writes only the pages that are not in a file that `can_share` accepts, among those
    /// that the memory was restored from or saved into this way. Returns the files that the memory now consists of.
    pub fn snapshot_changes(
        &mut self,
        state: &File,
        memory: ChangeFiles,
        notes: Vec<u8>,
        can_share: impl Fn(&File) -> bool,
    ) -> Result<&SavedMemory> {
        self.write_state(state, notes)?;
        let discards = self.bus.balloon.with_device(|balloon| std::mem::take(&mut balloon.discards));
        self.saves.note_discards(self.memory, &discards);
        self.saves.save_changes(self.memory, memory, can_share).context("cannot write the snapshot's memory")
    }

    fn write_state(&self, state: &File, notes: Vec<u8>) -> Result<()> {
        self.expect(State::Paused)?;
        self.flush_volumes()?;
        let mut sections = Sections::default();
        sections.put("notes", &ByteBuf::from(notes))?;
        self.host.save(self.fd, &self.vcpus.fds(), self.bus.io_apic, &mut sections)?;
        self.bus.save(&mut sections)?;
        let header = self.host.header(self.header.vcpus, self.header.memory_mib);
        sections.write(&header, state).context("cannot write the snapshot's state")
    }

    /// Returns the base of the memory that was restored, or that changes were last saved over.
    pub fn base_memory(&self) -> Option<&File> {
        self.saves.base()
    }

    /// Writes which pages the guest has used since its restore. The first call says which it needs to start.
    pub fn record_working_set(&mut self, file: &File) -> Result<()> {
        let recorder = self.recorder.as_mut().context("the VM was not made to record its pages")?;
        let private = private_pages::find(self.saves.page_map(), self.memory)?;
        let mapped = private_pages::find_mapped(self.saves.page_map(), self.memory)?;
        recorder.add(&private, &mapped).write(file)
    }

    /// For a blank VM. Its restore then maps the pages that the guest needs to start.
    pub fn use_working_set(&mut self, file: &File) -> Result<()> {
        self.expect(State::Blank)?;
        self.working_set = WorkingSet::read(file)?;
        Ok(())
    }

    /// Has [`Self::map_some_ahead`] go through all of the working set.
    pub fn begin_mapping_ahead(&mut self) {
        self.chores = self.working_set.chores_when_idle(&self.saves.pages_in_files());
    }

    /// Works on a paused VM for a fraction of a millisecond, and says whether that was the last of the work.
    pub fn map_some_ahead(&mut self) -> Result<bool> {
        self.expect(State::Paused)?;
        self.chores.do_batch(self.memory, &self.vcpus.fds()[0]);
        Ok(self.chores.is_empty())
    }

    /// For copying the writable disk of a paused VM.
    pub fn with_disk<T>(&self, action: impl FnOnce(&File) -> T) -> Result<T> {
        self.expect(State::Paused)?;
        self.bus.disk.with_device(|block| block.file().map(action)).context("the VM has no disk")
    }

    /// Makes sure that the host has lost no write to the writable disk.
    pub fn flush_disk(&self) -> Result<()> {
        self.bus.disk.with_device(|block| block.flush()).context("cannot write out its disk")
    }

    /// Syncs what the guest has written to its volumes.
    pub fn flush_volumes(&self) -> Result<()> {
        self.bus.flush_volumes().context("cannot write out its volumes")
    }

    /// Whether the guest waits for the host's disk to flush a volume.
    pub fn is_flushing(&self) -> bool {
        self.bus.is_flushing()
    }

    /// The guest's writes wait while the host's disk has fewer bytes free than this.
    pub fn keep_free(&self, bytes: u64) {
        self.bus.room.set_floor(bytes);
    }

    /// Lets the guest write out what its memory holds at the speed of the host's disk, and into its reserve.
    pub fn begin_writing_out(&self) {
        self.bus.room.set_allowance(u64::from(self.header.memory_mib) << 20);
    }

    /// Falls while the guest is writing out.
    pub fn left_to_write_out(&self) -> u64 {
        self.bus.room.allowance()
    }

    pub fn end_writing_out(&self) {
        self.bus.room.set_allowance(0);
    }

    /// How much room the writable disk takes on the host.
    pub fn disk_bytes(&self) -> Result<u64> {
        let about = self.bus.disk.with_device(|block| block.file().map(File::metadata));
        Ok(about.context("the VM has no disk")??.blocks() * 512)
    }

    /// Fills the next spare slot. The guest finds the device when it next probes that.
    pub fn add_volume(&self, file: File, read_only: bool) -> Result<()> {
        self.bus.add_volume(self.fd, file, read_only)
    }

    /// `tap` does not block, has a 12-byte virtio header, and offloads checksums and TCP segmentation.
    pub fn plug(&self, tap: OwnedFd) -> Result<()> {
        self.expect(State::Blank)?;
        let tap: &'static OwnedFd = Box::leak(Box::new(tap));
        self.bus.net.with_device(|net| net.plug(tap.as_fd()));
        Ok(())
    }

    /// No frame passes until [`Self::release_network`] or the next [`Self::resume`]. They wait, and none is lost.
    pub fn hold_network(&self) {
        self.bus.net.set_running(false);
    }

    pub fn release_network(&self) {
        self.bus.net.set_running(self.is_running());
    }

    /// A second, in each direction.
    pub fn limit_network(&self, bytes: Option<NonZeroU64>) {
        self.bus.net.limit(bytes);
    }

    /// What the guest received counts as read, and what it sent as written.
    pub fn network_traffic(&self) -> Traffic {
        self.bus.net.with_device(|net| net.traffic())
    }

    pub fn is_running(&self) -> bool {
        self.state == State::Running
    }

    pub fn resume(&mut self) -> Result<()> {
        self.expect(State::Paused)?;
        for vcpu in self.vcpus.fds() {
            arch::announce_pause(&vcpu);
        }
        self.bus.set_running(true);
        self.vcpus.resume();
        self.state = State::Running;
        Ok(())
    }

    pub fn pause(&mut self) -> Result<()> {
        self.expect(State::Running)?;
        self.vcpus.pause()?;
        self.bus.set_running(false);
        self.state = State::Paused;
        Ok(())
    }

    /// Readable once the guest can run no further.
    pub fn stop_event(&self) -> BorrowedFd<'_> {
        virtio::borrow(self.vcpus.stopped())
    }

    pub fn stop_reason(&self) -> Option<&str> {
        self.vcpus.stop_reason().or(self.bus.room.failure())
    }

    pub fn console(&self) -> Vec<u8> {
        lock(&self.bus.console).log().concat()
    }

    /// Passes the console on in pieces, unless it is being written. It neither waits nor allocates, for
    /// signal handlers' sake.
    pub fn console_reader(&self) -> ConsoleReader {
        let console = &self.bus.console;
        Box::new(move |each| console.try_lock().iter().flat_map(|console| console.log()).for_each(each))
    }

    /// How much of the end of its console is kept.
    pub fn limit_console(&self, bytes: usize) {
        lock(&self.bus.console).keep(bytes);
    }

    /// For all its disks together, a second.
    pub fn limit_disks(&self, bytes: Option<NonZeroU64>, requests: Option<NonZeroU64>) {
        let throttle = || Throttle::new([bytes, requests], self.bus.traffic(), Instant::now());
        *lock(&self.bus.throttle) = bytes.or(requests).map(|_| throttle());
    }

    pub fn disk_traffic(&self) -> Traffic {
        self.bus.traffic()
    }

    /// Readable when `vsock_receive` has work to do.
    pub fn vsock_event(&self) -> BorrowedFd<'_> {
        virtio::borrow(self.bus.vsock.kick())
    }

    /// Appends a bounded amount of what the guest has sent, and passes on what waited for it.
    pub fn vsock_receive(&self, received: &mut Vec<u8>) -> Link {
        self.bus.vsock.receive(received)
    }

    /// Passes on what the guest can take now and keeps the rest, whose size it returns.
    pub fn vsock_send(&self, bytes: &[u8]) -> usize {
        self.bus.vsock.send(bytes)
    }
}
