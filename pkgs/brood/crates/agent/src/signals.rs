//! Blocking and unblocking signals.

/// Blocks or unblocks a signal, and returns the set that holds it.
pub fn mask_signal(how: i32, signal: i32) -> libc::sigset_t {
    // SAFETY: all zeros is the empty set, and each call gets a pointer to that live local.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::sigprocmask(how, &set, std::ptr::null_mut());
        set
    }
}
