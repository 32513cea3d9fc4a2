//! The end record: however a worker ends, short of being killed, it first writes down why.

use brood_vmm::{ConsoleReader, KvmUnusable};
use brood_wire::agent::LAST_WORDS;
use brood_wire::end::{END_RECORD_HEADER, EndCause};
use std::ffi::{c_int, c_void};
use std::io::Write;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

static RECORD: AtomicI32 = AtomicI32::new(-1);
/// Lets a panic or a signal handler read the console, although neither can reach the VM.
pub static CONSOLE: OnceLock<ConsoleReader> = OnceLock::new();

/// Makes `record` this process's end record, and routes panics and fatal signals to it.
pub fn record_end_in(record: OwnedFd) {
    RECORD.store(record.into_raw_fd(), SeqCst);
    std::panic::set_hook(Box::new(|panic| {
        end(EndCause::Failed, &format!("the worker {panic}").replace('\n', " "), &[], || {})
    }));
    for signal in [libc::SIGSYS, libc::SIGBUS, libc::SIGSEGV, libc::SIGILL] {
        // SAFETY: all zeros is a valid `sigaction`, and the handler is async-signal-safe.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_fatal_signal as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

extern "C" fn on_fatal_signal(signal: c_int, info: *const libc::siginfo_t, _: *mut c_void) {
    /// How `siginfo_t` is laid out for `SIGSYS`.
    #[repr(C)]
    struct Violation {
        common: [c_int; 3],
        address: usize,
        call: c_int,
    }
    let mut line = std::io::Cursor::new([0; 128]);
    let _ = match signal {
        libc::SIGSYS => {
            // SAFETY: the kernel passes a whole `siginfo_t`, of which this is the start.
            let call = unsafe { (*info.cast::<Violation>()).call };
            write!(line, "seccomp stopped the worker at system call {call}")
        }
        libc::SIGBUS => write!(line, "guest memory is gone: its snapshot is truncated or unreadable"),
        _ => write!(line, "the worker crashed with signal {signal}"),
    };
    let length = usize::try_from(line.position()).unwrap_or(0);
    let cause = if signal == libc::SIGSYS { EndCause::Seccomp } else { EndCause::Failed };
    end(cause, str::from_utf8(&line.get_ref()[..length]).unwrap_or_default(), &[], || {});
}

/// Ends a worker that could not be set up.
pub fn fail(error: &anyhow::Error) -> ! {
    end(cause_of_failed_setup(error), &format!("{error:#}"), &[], || {})
}

fn cause_of_failed_setup(error: &anyhow::Error) -> EndCause {
    if error.is::<KvmUnusable>() { EndCause::KvmUnusable } else { EndCause::Failed }
}

/// Writes the record, calls `farewell` and exits. It allocates nothing, for signal handlers' sake.
pub fn end(cause: EndCause, reason: &str, console: &[u8], farewell: impl FnOnce()) -> ! {
    let record = RECORD.load(SeqCst);
    let mut head = std::io::Cursor::new([0; 64]);
    let _ = write!(head, "{END_RECORD_HEADER}{cause} ");
    // SAFETY: the call reads a live slice. Nothing can be done if it fails.
    let write = |part: &[u8]| _ = unsafe { libc::write(record, part.as_ptr().cast(), part.len()) };
    let head = &head.get_ref()[..usize::try_from(head.position()).unwrap_or(0)];
    [head, reason.as_bytes(), b"\n", console].into_iter().for_each(write);
    if let Some(read_console) = CONSOLE.get().filter(|_| console.is_empty()) {
        read_console(&write);
    }
    farewell();
    // SAFETY: this ends every thread without running the zygote's clean-up.
    unsafe { libc::_exit(1) }
}

/// An end that is no fault of the worker's or the guest's.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct Finished(pub EndCause, pub String);

/// Finds the cause and the reason of an end. KVM only knows that the guest reset itself, but the console may say why.
pub fn explain(error: &anyhow::Error, console: &[u8]) -> (EndCause, String) {
    if let Some(Finished(cause, reason)) = error.downcast_ref() {
        return (*cause, reason.replace(char::is_control, " "));
    }
    let console = String::from_utf8_lossy(console);
    let last = |marker: &str| {
        let line = console.rsplit_once(marker)?.1.lines().next()?;
        Some(line.chars().filter(|c| !c.is_control()).take(300).collect::<String>())
    };
    match (last("Kernel panic - not syncing: "), last(LAST_WORDS)) {
        (Some(_), Some(words)) => {
            (EndCause::Panicked, format!("the guest kernel panicked, because the agent failed: {words}"))
        }
        (Some(panic), None) => {
            let starved =
                ["Out of memory", "System is deadlocked on memory"].iter().any(|it| panic.starts_with(it));
            (
                if starved { EndCause::OutOfMemory } else { EndCause::Panicked },
                format!("the guest kernel panicked: {panic}"),
            )
        }
        (None, _) => (EndCause::Failed, format!("{error:#}")),
    }
}

#[test]
fn a_descriptor_that_makes_no_vm_is_blamed_on_kvm_and_a_mere_mention_of_it_is_not() {
    let not_kvm = std::fs::File::open("/dev/null").unwrap();
    let config =
        brood_vmm::Config { vcpus: 1, memory_mib: 64, vsock_port: 1, mac: [0; 6], records_pages: false };
    let error =
        brood_vmm::Vm::new(not_kvm.into(), std::fs::File::open("/dev/null").unwrap(), &config).err().unwrap();
    assert!(format!("{error:#}").starts_with("KVM cannot create a VM: "), "{error:#}");
    assert_eq!(cause_of_failed_setup(&error), EndCause::KvmUnusable);
    assert_eq!(cause_of_failed_setup(&anyhow::anyhow!("KVM is fine")), EndCause::Failed);
}
