//! Starting a command's first process.

use crate::cgroups::Cgroup;
use crate::user;
use brood_wire::command::TerminalSize;
use brood_wire::command::{DEFAULT_PATH, LOGIN_USER, Obstacle, Spec};
use brood_wire::frame;
use brood_wire::task::Task;
use rustix::fs::{Gid, OFlags, Uid, fchown, fcntl_setfl};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, ioctl_tiocsctty, setsid};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::termios::{Winsize, tcsetwinsize};
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

pub type Failure = (Obstacle, String);

/// The agent's ends of a new process, none of which blocks.
pub struct Launched {
    pub pid: Pid,
    pub stdin: Option<OwnedFd>,
    /// Standard output and error, or the terminal.
    pub outputs: Vec<OwnedFd>,
    /// The child's end of a terminal. If the child closed the last one, the terminal would hang up on it.
    pub terminal: Option<OwnedFd>,
    /// Holds a [`Failure`] frame if the process exited without running the program.
    pub report: OwnedFd,
}

/// Forks and returns. All that depends on the sandbox's files happens in the child, so that a FIFO
/// in place of `/etc/passwd` cannot hang the agent.
pub fn launch(spec: &Spec, cgroup: &Cgroup, null: &File) -> io::Result<Launched> {
    if spec.task.as_ref().is_some_and(Task::writes_files) {
        crate::tasks::turns::prepare()?;
    }
    let (stdin, outputs, stdio) = match spec.tty {
        Some(size) => terminal(size, spec.stdin)?,
        None => pipes(spec.stdin, null)?,
    };
    let (report, child_report) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    for ours in stdin.iter().chain(&outputs) {
        fcntl_setfl(ours, OFlags::NONBLOCK)?;
    }
    if let Some(pid) = fork_into(cgroup)? {
        let terminal = stdio.into_iter().next().filter(|_| spec.tty.is_some());
        return Ok(Launched { pid, stdin, outputs, terminal, report });
    }
    run_in_child(spec, stdio, child_report)
}

/// If the command cannot start, this says why on `report`.
pub fn run_in_child(spec: &Spec, stdio: [OwnedFd; 3], report: OwnedFd) -> ! {
    let Err((obstacle, mut message)) = become_command(spec, stdio);
    // It has to fit the pipe in one write.
    message.truncate(message.floor_char_boundary(1024));
    let _ = rustix::io::write(report, &frame::encode(&(obstacle, message)));
    // SAFETY: this ends the child without running the parent's clean-up.
    unsafe { libc::_exit(127) }
}

/// Our standard input and outputs, and the child's three.
type Ends = (Option<OwnedFd>, Vec<OwnedFd>, [OwnedFd; 3]);

fn pipes(has_stdin: bool, null: &File) -> io::Result<Ends> {
    let (child_stdin, stdin) = match has_stdin {
        true => pipe_with(PipeFlags::CLOEXEC).map(|(read, write)| (read, Some(write)))?,
        false => (null.try_clone()?.into(), None),
    };
    let (stdout, child_stdout) = pipe_with(PipeFlags::CLOEXEC)?;
    let (stderr, child_stderr) = pipe_with(PipeFlags::CLOEXEC)?;
    Ok((stdin, vec![stdout, stderr], [child_stdin, child_stdout, child_stderr]))
}

fn terminal(size: TerminalSize, has_stdin: bool) -> io::Result<Ends> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = openpt(flags)?;
    unlockpt(&ours)?;
    resize(&ours, size)?;
    let theirs = ioctl_tiocgptpeer(&ours, flags)?;
    let stdin = has_stdin.then(|| ours.try_clone()).transpose()?;
    Ok((stdin, vec![ours], [theirs.try_clone()?, theirs.try_clone()?, theirs]))
}

pub fn resize(terminal: &OwnedFd, TerminalSize { rows, columns }: TerminalSize) -> rustix::io::Result<()> {
    tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
}

/// `None` in the child. Being born in the cgroup avoids a move, which waits for an RCU grace period.
pub fn fork_into(cgroup: &Cgroup) -> io::Result<Option<Pid>> {
    // SAFETY: all zeros is a valid `clone_args`.
    let mut args: libc::clone_args = unsafe { std::mem::zeroed() };
    args.flags = CLONE_INTO_CGROUP;
    args.exit_signal = libc::SIGCHLD.cast_unsigned().into();
    args.cgroup = cgroup.folder.as_raw_fd().cast_unsigned().into();
    // SAFETY: this is a fork of a single-threaded process, so no lock is held in the copy. libc's
    // cached thread id is stale there, but the child starts no thread before it executes or exits.
    match unsafe { libc::syscall(libc::SYS_clone3, &args, size_of_val(&args)) } {
        ..0 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid.try_into().map_err(io::Error::other)?)),
    }
}

fn become_command(spec: &Spec, stdio: [OwnedFd; 3]) -> Result<Infallible, Failure> {
    let setup = |message: String| (Obstacle::Setup, message);
    if let Some(Task::Rehearse) = spec.task {
        crate::rehearsal::enter().map_err(|error| setup(format!("cannot rehearse: {error:#}")))?;
        return become_command(&Spec { task: None, ..spec.clone() }, stdio);
    }
    let usual = (spec.login && spec.user.is_empty()).then(|| user::look_up(LOGIN_USER).ok()).flatten();
    let user = usual.map_or_else(|| user::look_up(&spec.user), Ok).map_err(setup)?;
    let home = Some(Path::new(&user.home)).filter(|home| spec.login && home.is_dir());
    let workdir = home.unwrap_or(Path::new("/")).join(&spec.workdir);
    if spec.create_workdir {
        // If this fails, so does entering it, with the better message.
        let _ = std::fs::create_dir_all(&workdir);
    }
    std::env::set_current_dir(&workdir)
        .map_err(|error| setup(format!("cannot enter the working directory {workdir:?}: {error}")))?;
    assume(&user, &stdio, spec).map_err(|error| setup(format!("cannot become {:?}: {error}", spec.user)))?;

    if let Some(task) = &spec.task {
        crate::tasks::perform(task);
    }
    let (program, arguments) = spec.argv.split_first().ok_or_else(|| setup("the command is empty".into()))?;
    let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let error = std::process::Command::new(program)
        .args(arguments)
        .env_clear()
        .envs([("PATH", DEFAULT_PATH), ("HOME", &user.home), ("HOSTNAME", &hostname)])
        .envs(user.name.iter().filter(|_| spec.login).flat_map(|name| [("USER", name), ("LOGNAME", name)]))
        .envs(spec.tty.map(|_| ("TERM", "xterm")))
        .envs(spec.env.iter().map(|(name, value)| (name, value)))
        .exec();
    Err(match error.kind() {
        ErrorKind::NotFound if program.contains('/') && Path::new(program).exists() => {
            (Obstacle::NotFound, format!("{program}: its interpreter or loader is not in the image"))
        }
        ErrorKind::NotFound => (Obstacle::NotFound, format!("{program}: command not found")),
        _ => (Obstacle::NotExecutable, format!("{program}: cannot execute: {error}")),
    })
}

fn assume(user: &user::User, stdio: &[OwnedFd; 3], spec: &Spec) -> io::Result<()> {
    let uid = Uid::from_raw(user.uid);
    let gid = Gid::from_raw(user.gid);
    setsid()?;
    if spec.tty.is_some() {
        ioctl_tiocsctty(&stdio[0])?;
    }
    crate::signals::mask_signal(libc::SIG_UNBLOCK, libc::SIGCHLD);
    dup2_stdin(&stdio[0])?;
    dup2_stdout(&stdio[1])?;
    dup2_stderr(&stdio[2])?;
    if user.uid != 0 {
        // Otherwise the user could not open /dev/stdout.
        for pipe in &stdio[usize::from(!spec.stdin)..] {
            fchown(pipe, Some(uid), Some(gid))?;
        }
    }
    if spec.login && spec.task.is_some() {
        // It keeps root's capabilities, and what it makes belongs to the user.
        set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    }
    set_thread_groups(&user.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    set_thread_res_gid(gid, gid, gid)?;
    Ok(set_thread_res_uid(uid, uid, uid)?)
}
