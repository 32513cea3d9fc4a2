//! virtio-blk over a file of fixed size.
//!
//! Only a volume offers a flush. A sandbox's own disk does not outlive a host crash, so a guest has nothing
//! to gain from one, and could stall the host's disk with it.

use super::chain::{Buffers, Chain, Fault};
use super::{Device, Responder};
use crate::snapshot::Section;
use crate::throttle::Traffic;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const SECTOR: u64 = 512;
const MAX_SEGMENTS: u32 = 128;
const MAX_SEGMENT_BYTES: u32 = 256 << 10;
const MAX_REQUEST_BYTES: usize = (MAX_SEGMENTS * MAX_SEGMENT_BYTES) as usize;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RequestHeader {
    kind: U32,
    reserved: U32,
    sector: U64,
}

pub struct Block {
    file: Option<File>,
    sectors: u64,
    read_only: bool,
    is_volume: bool,
    pub traffic: Traffic,
}

#[derive(Serialize, Deserialize)]
pub struct Saved {
    sectors: u64,
}

impl Section for Saved {
    const VERSION: u32 = 1;
}

impl Block {
    pub fn new(read_only: bool) -> Self {
        Self { file: None, sectors: 0, read_only, is_volume: false, traffic: Traffic::default() }
    }

    pub fn volume(read_only: bool) -> Self {
        Self { is_volume: true, ..Self::new(read_only) }
    }

    pub fn file(&self) -> Option<&File> {
        self.file.as_ref()
    }

    pub fn flush(&self) -> io::Result<()> {
        self.file.iter().filter(|_| self.is_volume && !self.read_only).try_for_each(File::sync_data)
    }

    pub fn attach(&mut self, file: File) -> Result<()> {
        self.sectors = file.metadata()?.len() / SECTOR;
        self.file = Some(file);
        Ok(())
    }

    /// Moves bytes straight between the file and guest memory.
    fn transfer(&self, sector: u64, buffers: &mut Buffers, write: bool) -> io::Result<()> {
        let length = buffers.len();
        let end = sector.checked_add(length as u64 / SECTOR).filter(|end| *end <= self.sectors);
        let allowed = length <= MAX_REQUEST_BYTES
            && (length as u64).is_multiple_of(SECTOR)
            && !(write && self.read_only);
        let (Some(file), Some(_), true) = (&self.file, end, allowed) else {
            return Err(ErrorKind::InvalidInput.into());
        };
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

impl Responder for Block {
    fn respond(&mut self, request: &mut Chain) -> Result<usize, Fault> {
        let mut header = RequestHeader::new_zeroed();
        request.readable.read(header.as_mut_bytes())?;
        let status_byte = request.writable.take_last_byte()?;
        let (sector, room, given) = (header.sector.get(), request.writable.len(), request.readable.len());
        let outcome = match header.kind.get() {
            VIRTIO_BLK_T_IN => Some(self.transfer(sector, &mut request.writable, false).map(|()| room)),
            VIRTIO_BLK_T_OUT => Some(self.transfer(sector, &mut request.readable, true).map(|()| 0)),
            VIRTIO_BLK_T_FLUSH if self.is_volume => Some(self.flush().map(|()| 0)),
            _ => None,
        };
        self.traffic.requests += 1;
        self.traffic.read += (room - request.writable.len()) as u64;
        self.traffic.written += (given - request.readable.len()) as u64;
        let (status, written) = match outcome {
            Some(Ok(written)) => (VIRTIO_BLK_S_OK, written),
            Some(Err(_)) => (VIRTIO_BLK_S_IOERR, 0),
            None => (VIRTIO_BLK_S_UNSUPP, 0),
        };
        status_byte.copy_from(&[u8::try_from(status)?]);
        Ok(written + 1)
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

    fn reset(&mut self) {}

    fn save(&self) -> Saved {
        Saved { sectors: self.sectors }
    }

    fn restore(&mut self, saved: Saved) -> Result<()> {
        let (found, expected) = (self.sectors * SECTOR, saved.sectors.saturating_mul(SECTOR));
        ensure!(found == expected, "the file is truncated or replaced: {found} bytes, not {expected}");
        Ok(())
    }
}
