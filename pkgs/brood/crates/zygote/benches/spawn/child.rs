//! What every child does: it writes the time to one pipe, and waits for a byte from another before it exits.

use anyhow::{Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::time::{ClockId, clock_gettime};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, RawFd};
use std::time::Duration;

/// The ends of each pipe, at numbers that a program with no C library can know.
const BIRTHS: [RawFd; 2] = [100, 101];
const RELEASES: [RawFd; 2] = [102, 103];

// It needs no loader and no stack but the one that it is given, so it serves after a fork and as a whole program.
std::arch::global_asm!(
    ".globl child_begins, child_ends",
    "child_begins:",
    "sub rsp, 256",
    "mov eax, {clock_gettime}; mov edi, {monotonic}; mov rsi, rsp; syscall",
    "mov eax, {write}; mov edi, {births}; mov edx, 16; syscall",
    "mov eax, {read}; mov edi, {releases}; mov edx, 1; syscall",
    "mov eax, {exit}; xor edi, edi; syscall",
    "child_ends:",
    clock_gettime = const libc::SYS_clock_gettime,
    monotonic = const libc::CLOCK_MONOTONIC,
    write = const libc::SYS_write,
    read = const libc::SYS_read,
    exit = const libc::SYS_exit_group,
    births = const BIRTHS[1],
    releases = const RELEASES[0],
);

unsafe extern "C" {
    pub safe fn child_begins() -> !;
    safe static child_ends: u8;
}

fn end(number: RawFd) -> BorrowedFd<'static> {
    // SAFETY: `open_pipes` comes first, and nothing closes what it made.
    unsafe { BorrowedFd::borrow_raw(number) }
}

pub fn open_pipes() -> Result<()> {
    for numbers in [BIRTHS, RELEASES] {
        for (made, number) in <[_; 2]>::from(rustix::pipe::pipe()?).into_iter().zip(numbers) {
            // SAFETY: nothing else in this process has a descriptor so high.
            ensure!(unsafe { libc::dup2(made.as_raw_fd(), number) } == number, "dup2 failed");
        }
    }
    Ok(())
}

/// The path of the smallest program that does it: two ELF headers and those instructions.
pub fn program() -> Result<String> {
    const BASE: u64 = 0x40_0000;
    const HEADERS: u64 = 64 + 56;
    let start = child_begins as *const u8;
    // SAFETY: the two symbols bound the instructions above, which are mapped readable.
    let code = unsafe { std::slice::from_raw_parts(start, (&raw const child_ends).addr() - start.addr()) };
    let size = HEADERS + code.len() as u64;
    let mut file = File::from(memfd_create("child", MemfdFlags::empty())?);
    file.write_all(b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0")?;
    file.write_all([BASE + HEADERS, 64, 0].map(u64::to_le_bytes).as_flattened())?;
    file.write_all([0, 0, 64, 56, 1, 0, 0, 0].map(u16::to_le_bytes).as_flattened())?;
    file.write_all([libc::PT_LOAD, libc::PF_R | libc::PF_X].map(u32::to_le_bytes).as_flattened())?;
    file.write_all([0, BASE, BASE, size, size, 4096].map(u64::to_le_bytes).as_flattened())?;
    file.write_all(code)?;
    // A file that is open for writing cannot be run.
    Ok(format!("/proc/self/fd/{}", File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))?.into_raw_fd()))
}

pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().expect("that clock is never negative")
}

/// The same as a child does, for a worker that lives on.
pub fn report_and_wait() -> Result<()> {
    let time = now();
    rustix::io::write(
        end(BIRTHS[1]),
        [time.as_secs(), time.subsec_nanos().into()].map(u64::to_le_bytes).as_flattened(),
    )?;
    Ok(rustix::io::read(end(RELEASES[0]), &mut [0]).map(drop)?)
}

pub fn last_birth(count: u8) -> Result<Duration> {
    (0..count).try_fold(Duration::ZERO, |last, _| {
        let mut time = [[0; 8]; 2];
        ensure!(rustix::io::read(end(BIRTHS[0]), time.as_flattened_mut())? == 16, "a short report");
        let [seconds, nanoseconds] = time.map(u64::from_le_bytes);
        Ok(last.max(Duration::new(seconds, nanoseconds.try_into()?)))
    })
}

pub fn release(count: u8) -> Result<()> {
    Ok(rustix::io::write(end(RELEASES[1]), &vec![0; count.into()]).map(drop)?)
}
