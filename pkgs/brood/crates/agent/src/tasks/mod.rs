//! What a child of the agent does in place of running a program; see [`brood_wire::task`].

mod draft;
pub mod export;
mod files;
mod pack;
pub mod place;
mod port;
mod survey;
#[cfg(test)]
mod tests;
mod unpack;
mod watch;

use brood_wire::frame;
use brood_wire::task::{OTHER_FAILURE, Task};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::FromRawFd;
use std::path::Path;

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
            files::describe(path.as_ref(), *follow).and_then(|it| send(&mut out, &it))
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

fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {error}", path.display()))
}

fn shrank() -> io::Error {
    io::Error::other("it shrank while it was read")
}

/// Says that what the task was given is open, and its stream follows.
fn begin(out: &mut impl Write) -> io::Result<()> {
    out.write_all(&[0])
}

fn send(out: &mut impl Write, record: &impl serde::Serialize) -> io::Result<()> {
    out.write_all(&frame::encode(record))
}

/// `io::copy` would splice, which pins the file's pages in the pipe, where later writes still change them.
fn copy(from: &mut impl io::Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = vec![0; brood_wire::command::CHUNK];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length])?,
        }
    }
}
