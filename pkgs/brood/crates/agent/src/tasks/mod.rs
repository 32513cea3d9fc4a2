//! What a child of the agent does in place of running a program; see [`brood_wire::task`].

mod draft;
mod errors;
pub mod export;
mod files;
mod pack;
pub mod place;
mod port;
mod stream;
mod survey;
#[cfg(test)]
mod tests;
mod unpack;
mod watch;

use brood_wire::task::{OTHER_FAILURE, Task};
use std::fs::{self, File};
use std::io;
use std::os::fd::FromRawFd;

pub fn perform(task: &Task) -> ! {
    // SAFETY: this never returns, so the agent's own descriptors are not touched again, and the standard streams get
    // one owner each. With no `exec`, nothing else would close other commands' pipes.
    let (mut input, mut out) = unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0);
        (File::from_raw_fd(0), File::from_raw_fd(1))
    };
    let outcome = match task {
        Task::Read(path) => files::read(path, &mut out),
        Task::Write { path, mode } => files::write(path, *mode, &mut input),
        Task::Stat { path, follow } => {
            files::describe(path.as_ref(), *follow).and_then(|info| stream::send(&mut out, &info))
        }
        Task::List(path) => files::list(path, &mut out),
        Task::MakeFolder(path) => fs::create_dir_all(path),
        Task::Move { from, to } => fs::rename(from, to),
        Task::Remove { path, recursive } => files::remove(path, *recursive),
        Task::Watch { path, recursive } => watch::watch(path, *recursive, &mut out),
        Task::Pack(path) => pack::pack(path, &mut out),
        Task::Unpack(path) => unpack::unpack(path, &mut input),
        Task::Connect(port) => port::relay(*port, &input, &mut out),
        Task::Export { root, sources } => export::export(root, sources, &mut out),
        Task::Place(placement) => place::place(placement, &mut input),
        Task::Survey { path, depth } => survey::survey(path, *depth, &mut out),
    };
    let status = outcome.map_or_else(|error| complain(&error), |()| 0);
    // SAFETY: this ends the child without running the parent's clean-up.
    unsafe { libc::_exit(status) }
}

fn complain(error: &io::Error) -> i32 {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let text = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    // SAFETY: the descriptor is open for good.
    let _ = rustix::io::write(unsafe { std::os::fd::BorrowedFd::borrow_raw(2) }, text.as_bytes());
    error.raw_os_error().unwrap_or(OTHER_FAILURE.into())
}
