//! What a child of the agent does in place of running a program; see [`brood_wire::task`].

mod draft;
mod errors;
pub mod export;
mod files;
mod metadata;
mod pack;
pub mod place;
mod port;
mod stream;
mod survey;
#[cfg(test)]
mod tests;
pub mod turns;
mod unpack;
pub mod volume;
mod watch;
mod write;
#[cfg(test)]
mod write_tests;

use brood_wire::task::{OTHER_FAILURE, Task};
use std::fs::{self, File};
use std::io;
use std::os::fd::FromRawFd;
use survey::Owners;
use write::Settings;

pub fn perform(task: &Task) -> ! {
    // SAFETY: this never returns, so the agent's own descriptors are not touched again, and the standard streams get
    // one owner each. With no `exec`, nothing else would close other commands' pipes.
    let (mut input, mut out) = unsafe {
        let kept = turns::descriptor().unwrap_or(2);
        libc::syscall(libc::SYS_close_range, 3, kept - 1, 0);
        libc::syscall(libc::SYS_close_range, kept + 1, u32::MAX, 0);
        (File::from_raw_fd(0), File::from_raw_fd(1))
    };
    let outcome = match task {
        Task::Read(path) => files::read(path, &mut out),
        Task::Write { path, mode } => {
            write::write(path, Settings { mode: *mode, metadata: None }, &mut input)
        }
        Task::WriteWithMetadata { path, metadata } => {
            write::write(path, Settings { mode: None, metadata: Some(metadata) }, &mut input)
        }
        Task::Stat { path, follow } => {
            files::describe(path.as_ref(), *follow).and_then(|info| stream::send(&mut out, &info))
        }
        Task::List(path) => files::list(path, &mut out),
        Task::MakeFolder(path) => fs::create_dir_all(path),
        Task::Move { from, to } => fs::rename(from, to),
        Task::Remove { path, recursive } => files::remove(path, *recursive),
        Task::Watch { path, recursive } => watch::watch(path, *recursive, &mut out),
        Task::WatchWithNotices { path, recursive, with_entries } => {
            watch::watch_with_notices(path, *recursive, *with_entries, &input, &mut out)
        }
        Task::Volume(task) => volume::perform(task, &mut input, &mut out),
        Task::Rehearse => Err(io::Error::other("a rehearsal runs a program")),
        Task::Pack(path) => pack::pack(path, &mut out),
        Task::Unpack(path) => unpack::unpack(path, &mut input),
        Task::Connect(port) => port::relay(*port, &input, &mut out),
        Task::Export { root, sources } => export::export(root, sources, &mut out),
        Task::Place(placement) => place::place(placement, &mut input),
        Task::Survey { path, depth } => survey::survey(path, *depth, Owners::look_at, &mut out),
        Task::SurveyWithMetadata { path, depth } => {
            survey::survey(path, *depth, Owners::look_closely_at, &mut out)
        }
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
