//! A cgroup per command, so that a kill also reaches children that left its session.

use rustix::fs::{AtFlags, Mode, OFlags, mkdirat, openat, unlinkat};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

pub const ROOT: &str = "/sys/fs/cgroup";

pub struct Cgroups {
    root: File,
    made: u64,
    /// Those of finished commands, some with background processes still inside.
    released: Vec<Cgroup>,
}

pub struct Cgroup {
    pub folder: OwnedFd,
    name: String,
    killed: bool,
}

impl Cgroups {
    pub fn open() -> io::Result<Self> {
        std::fs::write(format!("{ROOT}/cgroup.subtree_control"), "+pids")?;
        let commands = format!("{ROOT}/commands");
        std::fs::create_dir(&commands)?;
        Ok(Self { root: File::open(commands)?, made: 0, released: Vec::new() })
    }

    pub fn limit_processes(&self, count: u32) -> io::Result<()> {
        self.set("pids.max", count)
    }

    /// This fails only if root in the sandbox has removed the cgroup.
    pub fn freeze(&self, frozen: bool) {
        let _ = self.set("cgroup.freeze", frozen.into());
    }

    fn set(&self, name: &str, value: u32) -> io::Result<()> {
        let file = openat(&self.root, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        File::from(file).write_all(value.to_string().as_bytes())
    }

    /// An empty cgroup. Using the last one again is cheaper than making one.
    pub fn take(&mut self) -> io::Result<Cgroup> {
        let reused = self.released.pop_if(|last| !last.killed && last.is_empty());
        let busy = Err(rustix::io::Errno::BUSY);
        self.released.retain(|old| unlinkat(&self.root, &old.name, AtFlags::REMOVEDIR) == busy);
        if let Some(cgroup) = reused {
            return Ok(cgroup);
        }
        self.made += 1;
        let name = self.made.to_string();
        mkdirat(&self.root, &name, Mode::from(0o755))?;
        let folder = openat(&self.root, &name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Cgroup { folder, name, killed: false })
    }

    pub fn release(&mut self, cgroup: Cgroup) {
        self.released.push(cgroup);
    }
}

impl Cgroup {
    fn open(&self, file: &str, access: OFlags) -> rustix::io::Result<OwnedFd> {
        openat(&self.folder, file, access | OFlags::CLOEXEC, Mode::empty())
    }

    fn is_empty(&self) -> bool {
        let mut text = [0; 11];
        let read =
            self.open("cgroup.events", OFlags::RDONLY).and_then(|file| rustix::io::read(file, &mut text));
        read.is_ok() && &text == b"populated 0"
    }

    pub fn kill(&mut self) {
        self.killed = true;
        // This fails only if root in the sandbox has removed the cgroup, which was then empty.
        let _ = self.open("cgroup.kill", OFlags::WRONLY).and_then(|file| rustix::io::write(file, b"1"));
    }
}
