//! The system calls that a worker may make once its VM and threads exist. Any other raises `SIGSYS`,
//! which ends the worker with the call's number on record.
//!
//! It cannot open, create, connect, execute or map code, or start a thread or process.

use anyhow::Result;
use libc::*;
use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule};
use std::collections::BTreeMap;
use std::mem::offset_of;

const CALLS_PER_LIST: usize = 6;

#[rustfmt::skip]
const ALWAYS: &[c_long] = &[
    // Descriptors that it was handed, and its own eventfds.
    SYS_read, SYS_write, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_lseek, SYS_ftruncate,
    SYS_writev, SYS_fdatasync, SYS_copy_file_range, SYS_fstat, SYS_fstatfs, SYS_statx, SYS_close, SYS_ppoll,
    SYS_epoll_pwait,
    // The control socket.
    SYS_accept4, SYS_recvmsg, SYS_sendmsg, SYS_shutdown,
    // The allocator and guest memory.
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise,
    // Locks, and kicking vCPUs. In its own pid namespace, a worker can signal only itself.
    SYS_futex, SYS_sched_yield, SYS_getpid, SYS_gettid, SYS_tgkill, SYS_rt_sigprocmask, SYS_rt_sigreturn,
    SYS_restart_syscall,
    // The disk throttle.
    SYS_clock_nanosleep,
    // The clock is a system call on hosts whose clock source has no vDSO support.
    SYS_clock_gettime, SYS_getrandom, SYS_exit_group,
];

/// Compiled once, in the zygote.
pub fn compile() -> Result<BpfProgram> {
    let when = |argument: u8, operation: SeccompCmpOp, value: u32| -> Result<SeccompRule> {
        Ok(SeccompRule::new(vec![SeccompCondition::new(argument, Dword, operation, value.into())?])?)
    };
    let mut rules: BTreeMap<_, _> = ALWAYS.iter().map(|call| (*call, Vec::new())).collect();
    let clone_file = u32::try_from(FICLONE)?;
    let requests = brood_vmm::ioctls().chain([clone_file]).map(|request| when(1, Eq, request));
    rules.insert(SYS_ioctl, requests.collect::<Result<_>>()?);
    for call in [SYS_mmap, SYS_mprotect] {
        rules.insert(call, vec![when(2, MaskedEq(PROT_EXEC.cast_unsigned().into()), 0)?]);
    }
    // Debug builds of Rust check that a descriptor is open before they close it.
    rules.insert(SYS_fcntl, vec![when(1, Eq, F_GETFD.cast_unsigned())?]);
    search(&Vec::from_iter(rules))
}

/// The kernel runs a new filter on every call's number to fill a cache, and seccompiler's is one long list. So a
/// binary search picks a short one. Each is a whole filter that allows only its own calls, whatever led to it.
fn search(rules: &[(c_long, Vec<SeccompRule>)]) -> Result<BpfProgram> {
    if rules.len() <= CALLS_PER_LIST {
        let rules = rules.iter().cloned().collect();
        let arch = std::env::consts::ARCH.try_into()?;
        return Ok(SeccompFilter::new(rules, SeccompAction::Trap, SeccompAction::Allow, arch)?.try_into()?);
    }
    let (low, high) = rules.split_at(rules.len() / 2);
    let middle = high[0].0.try_into()?;
    let low = search(low)?;
    let high = search(high)?;
    let step =
        |code: u32, k, jf| anyhow::Ok(seccompiler::sock_filter { code: code.try_into()?, jt: 0, jf, k });
    let fork = vec![
        step(BPF_LD | BPF_W | BPF_ABS, offset_of!(seccomp_data, nr).try_into()?, 0)?,
        step(BPF_JMP | BPF_JGE | BPF_K, middle, 1)?,
        step(BPF_JMP | BPF_JA, low.len().try_into()?, 0)?,
    ];
    Ok([fork, low, high].concat())
}

/// Gets out of the way what libraries do on first use, with calls that the filter forbids.
pub fn tame_libraries() {
    // glibc reads `/proc` and `/sys` when it first trims or adds a thread's heap. With one, it does neither.
    // SAFETY: this only sets a parameter, and no other thread exists yet.
    unsafe { mallopt(M_ARENA_MAX, 1) };
    // rustix asks the kernel where the vDSO is.
    let _ = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
}
