//! virtio-blk over a file of fixed size.
//!
//! Only a volume offers a flush. A sandbox's own disk does not outlive a host crash, so a guest has nothing
//! to gain from one, and could stall the host's disk with it.
//!
//! A flush can take seconds, so the I/O thread only notes that one is wanted, and another thread syncs the file. The
//! request stays in its queue meanwhile. So a pause has nothing in flight to wait for, and a restored VM finds it again.

use super::chain::{Buffers, Chain, Fault};
use super::{Device, Port, Responder, Virtio};
use crate::room::Room;
use crate::snapshot::Section;
use crate::throttle::Traffic;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const SECTOR: u64 = 512;
const MAX_SEGMENTS: u32 = 128;
const MAX_SEGMENT_BYTES: u32 = 256 << 10;
const MAX_REQUEST_BYTES: usize = (MAX_SEGMENTS * MAX_SEGMENT_BYTES) as usize;
/// How much is written between two looks at the host's free space.
const BYTES_PER_LOOK: usize = 1 << 20;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RequestHeader {
    kind: U32,
    reserved: U32,
    sector: U64,
}

pub struct Block {
    file: Option<Arc<File>>,
    sectors: u64,
    read_only: bool,
    is_volume: bool,
    room: Arc<Room>,
    bytes_until_look: usize,
    /// Whether the last request is still in its queue, to be tried again.
    is_waiting: bool,
    durability: Durability,
    pub traffic: Traffic,
}

/// How far the guest's writes are on their way to the host's disk. Each write goes back to the start.
#[derive(Clone, Copy, PartialEq)]
enum Durability {
    Dirty,
    FlushWanted,
    Flushing,
    Clean,
}

enum Outcome {
    /// With the number of bytes that the guest was given.
    Done(usize),
    Failed,
    Unsupported,
    Postponed,
}

#[derive(Serialize, Deserialize)]
pub struct Saved {
    sectors: u64,
}

impl Section for Saved {
    const VERSION: u32 = 1;
}

impl Block {
    pub fn new(read_only: bool, room: Arc<Room>) -> Self {
        Self {
            file: None,
            sectors: 0,
            read_only,
            is_volume: false,
            room,
            bytes_until_look: 0,
            is_waiting: false,
            // The file's last writer may have died without a flush.
            durability: if read_only { Durability::Clean } else { Durability::Dirty },
            traffic: Traffic::default(),
        }
    }

    pub fn volume(read_only: bool, room: Arc<Room>) -> Self {
        Self { is_volume: true, ..Self::new(read_only, room) }
    }

    pub fn file(&self) -> Option<&File> {
        self.file.as_deref()
    }

    /// Syncs the file on the caller's thread, for a save. A failure ends the VM.
    pub fn flush(&self) -> io::Result<()> {
        match self.file().filter(|_| !self.read_only) {
            Some(file) => self.room.sync(|| file.sync_data()),
            None => Ok(()),
        }
    }

    /// Whether the guest has asked for a flush that has yet to end.
    pub fn is_flushing(&self) -> bool {
        matches!(self.durability, Durability::FlushWanted | Durability::Flushing)
    }

    fn ask_for_flush(&mut self) -> Outcome {
        match self.durability {
            Durability::Clean => return Outcome::Done(0),
            Durability::Dirty => self.durability = Durability::FlushWanted,
            Durability::FlushWanted | Durability::Flushing => {}
        }
        Outcome::Postponed
    }

    /// Returns what to sync, if a flush is wanted.
    fn begin_flush(&mut self) -> Option<(Arc<File>, Arc<Room>)> {
        if self.durability != Durability::FlushWanted {
            return None;
        }
        self.durability = Durability::Flushing;
        Some((self.file.clone()?, self.room.clone()))
    }

    fn end_flush(&mut self) {
        // A guest that is being brought to rest has made progress, even before it has the answer.
        self.room.spend(0);
        // After a reset, the guest can have written while the sync ran. That write needs another.
        if self.durability == Durability::Flushing {
            self.durability = Durability::Clean;
        }
    }

    pub fn attach(&mut self, file: File) -> Result<()> {
        self.sectors = file.metadata()?.len() / SECTOR;
        self.file = Some(Arc::new(file));
        Ok(())
    }

    /// The file, if a request for these sectors is in order.
    fn file_for(&self, sector: u64, length: usize) -> Option<&File> {
        let is_inside = sector.checked_add(length as u64 / SECTOR).is_some_and(|end| end <= self.sectors);
        let is_whole = length <= MAX_REQUEST_BYTES && (length as u64).is_multiple_of(SECTOR);
        self.file().filter(|_| is_inside && is_whole)
    }

    fn read(&self, sector: u64, buffers: &mut Buffers) -> Outcome {
        let length = buffers.len();
        match self.file_for(sector, length).map(|file| Self::transfer(file, sector, buffers, false)) {
            Some(Ok(())) => Outcome::Done(length),
            _ => Outcome::Failed,
        }
    }

    fn write(&mut self, sector: u64, buffers: &mut Buffers) -> Outcome {
        if self.read_only {
            return Outcome::Failed;
        }
        self.durability = Durability::Dirty;
        let length = buffers.len();
        let Some(file) = self.file_for(sector, length) else {
            return Outcome::Failed;
        };
        let must_look = length >= self.bytes_until_look;
        if must_look && !self.room.admits_writes_to(file) {
            return Outcome::Postponed;
        }
        if let Err(error) = Self::transfer(file, sector, buffers, true) {
            self.room.note_failed_write(&error);
            return Outcome::Postponed;
        }
        self.bytes_until_look = if must_look { BYTES_PER_LOOK } else { self.bytes_until_look - length };
        Outcome::Done(0)
    }

    /// Moves bytes straight between the file and guest memory.
    fn transfer(file: &File, sector: u64, buffers: &mut Buffers, write: bool) -> io::Result<()> {
        let length = buffers.len();
        let mut done = 0;
        while done < length {
            let vectors = buffers.vectors();
            let count = vectors.len().try_into().map_err(io::Error::other)?;
            let offset = (sector * SECTOR + done as u64).cast_signed();
            let call = if write { libc::pwritev } else { libc::preadv };
            // SAFETY: each vector is a checked slice of guest memory, which is mapped for good and
            // which Rust code only reaches through volatile accesses.
            let moved = unsafe { call(file.as_raw_fd(), vectors.as_ptr(), count, offset) };
            let moved = usize::try_from(moved).map_err(|_| io::Error::last_os_error())?;
            if moved == 0 || buffers.consume(moved, |_, _| {}).is_err() {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            done += moved;
        }
        Ok(())
    }
}

impl Virtio<Block> {
    /// Carries out the flush that the guest waits for, if any, by calling `sync`. The device is not locked meanwhile.
    pub fn serve_flush(&self, sync: impl FnOnce(&File) -> io::Result<()>) {
        let Some((file, room)) = self.with_device(Block::begin_flush) else { return };
        if room.sync(|| sync(&file)).is_ok() {
            self.with_device(Block::end_flush);
        }
        // The I/O thread now answers the request, or finds that the VM must end.
        let _ = self.kick().write(1);
    }
}

impl Responder for Block {
    fn respond(&mut self, request: &mut Chain) -> Result<usize, Fault> {
        let mut header = RequestHeader::new_zeroed();
        request.readable.read(header.as_mut_bytes())?;
        let status_byte = request.writable.take_last_byte()?;
        let sector = header.sector.get();
        let to_read = request.writable.len();
        let to_write = request.readable.len();
        let outcome = match header.kind.get() {
            _ if self.room.failure().is_some() => Outcome::Postponed,
            VIRTIO_BLK_T_IN => self.read(sector, &mut request.writable),
            VIRTIO_BLK_T_OUT => self.write(sector, &mut request.readable),
            VIRTIO_BLK_T_FLUSH if self.is_volume => self.ask_for_flush(),
            _ => Outcome::Unsupported,
        };
        self.is_waiting = matches!(outcome, Outcome::Postponed);
        let (status, written) = match outcome {
            Outcome::Done(written) => (VIRTIO_BLK_S_OK, written),
            Outcome::Failed => (VIRTIO_BLK_S_IOERR, 0),
            Outcome::Unsupported => (VIRTIO_BLK_S_UNSUPP, 0),
            Outcome::Postponed => return Ok(0),
        };
        let moved = Traffic {
            requests: 1,
            read: (to_read - request.writable.len()) as u64,
            written: (to_write - request.readable.len()) as u64,
        };
        self.traffic = self.traffic + moved;
        self.room.spend(moved.read + moved.written);
        status_byte.copy_from(&[u8::try_from(status)?]);
        Ok(written + 1)
    }

    fn has_postponed(&self) -> bool {
        self.is_waiting
    }
}

impl Device for Block {
    const ID: u32 = VIRTIO_ID_BLOCK;
    const QUEUES: usize = 1;
    type Saved = Saved;

    fn is_present(&self) -> bool {
        self.file.is_some()
    }

    fn features(&self) -> u64 {
        1 << VIRTIO_BLK_F_SIZE_MAX
            | 1 << VIRTIO_BLK_F_SEG_MAX
            | u64::from(self.read_only) << VIRTIO_BLK_F_RO
            | u64::from(self.is_volume) << VIRTIO_BLK_F_FLUSH
    }

    fn config(&self) -> Vec<u8> {
        [&self.sectors.to_le_bytes()[..], &MAX_SEGMENT_BYTES.to_le_bytes(), &MAX_SEGMENTS.to_le_bytes()]
            .concat()
    }

    fn reset(&mut self) {
        self.is_waiting = false;
    }

    fn save(&self) -> Saved {
        Saved { sectors: self.sectors }
    }

    fn restore(&mut self, saved: Saved) -> Result<()> {
        let found = self.sectors * SECTOR;
        let expected = saved.sectors.saturating_mul(SECTOR);
        ensure!(found == expected, "the file is truncated or replaced: {found} bytes, not {expected}");
        Ok(())
    }
}
