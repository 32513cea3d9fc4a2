//! The files in `/etc` that the agent provides. As in Docker, the image's own versions give way. Those on the writable
//! disk are from an earlier boot, and are the user's by now.

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, openat2, statat};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// What `/etc/hosts` gives for the sandbox's own name, as on Debian.
pub const OWN_NAME_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 1, 1);
/// How much of a file is searched for a name.
const MAX_TEXT: u64 = 1 << 20;
/// A sandbox's id ends in this many random hex digits.
const ID_DIGITS: usize = 14;

pub struct Provided {
    folder: File,
    name: &'static str,
    /// `None` if there is nothing that the agent can write to.
    file: Option<File>,
    /// Whether this boot made it.
    is_new: bool,
}

impl Provided {
    /// `disk` is the root folder of the writable disk. A file that stays needs no room, so a full disk boots too.
    pub fn open(disk: &File, name: &'static str) -> Result<Self> {
        fs::create_dir_all("/etc").context("the image's /etc is not a folder")?;
        let folder = File::open("/etc")?;
        let path = fs::canonicalize("/etc")?.join(name);
        let mut options = File::options();
        options.read(true).write(true);
        if let Ok(about) = path.symlink_metadata()
            && is_on_disk(disk, &path)
        {
            // Opening a pipe could hang, and what a link leads to is not ours.
            let file = about.is_file().then(|| options.open(&path).ok()).flatten();
            return Ok(Self { folder, name, file, is_new: false });
        }
        let _ = fs::remove_file(&path);
        let file = unless_full(options.create_new(true).open(&path));
        let file = file.with_context(|| format!("cannot create /etc/{name}"))?;
        Ok(Self { folder, name, file, is_new: true })
    }

    /// Turns to the file that has the name now. `sed -i` and most editors put a new one in place of the old.
    pub fn reopen(&mut self) {
        // The agent must not wait for a pipe. Nor may it enter a mount, whose FUSE server would be frozen now.
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let bounds = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        let file = openat2(&self.folder, self.name, flags, Mode::empty(), bounds).map(File::from);
        self.file = file.ok().filter(|file| file.metadata().is_ok_and(|about| about.is_file()));
        self.is_new = false;
    }

    /// Only a new file gets the text.
    pub fn fill(&self, text: &str) -> io::Result<()> {
        match &self.file {
            Some(file) if self.is_new => unless_full(file.write_all_at(text.as_bytes(), 0)).map(drop),
            _ => Ok(()),
        }
    }

    /// Empty if it cannot be read.
    pub fn text(&self) -> Vec<u8> {
        let read = |file: &File| {
            let mut bytes = vec![0; usize::try_from(file.metadata().ok()?.len().min(MAX_TEXT)).ok()?];
            file.read_exact_at(&mut bytes, 0).ok().map(|()| bytes)
        };
        self.file.as_ref().and_then(read).unwrap_or_default()
    }

    /// Writes over each mention of the old id, and so keeps all else and needs no room.
    pub fn rename(&self, old: &[u8], new: &[u8]) {
        let Some(file) = self.file.as_ref().filter(|_| old.len() == new.len() && old != new) else { return };
        for (offset, _) in (0..).zip(self.text().windows(old.len())).filter(|(_, word)| *word == old) {
            // What a tenant has made of these files is no reason to fail its fork or its boot.
            let _ = file.write_all_at(new, offset);
        }
    }
}

/// Whether the overlay's upper folder has it. A device there marks a file that was removed.
fn is_on_disk(disk: &File, path: &Path) -> bool {
    let upper = Path::new("upper").join(path.strip_prefix("/").unwrap_or(path));
    statat(disk, upper, AtFlags::SYMLINK_NOFOLLOW)
        .is_ok_and(|about| FileType::from_raw_mode(about.st_mode) != FileType::CharacterDevice)
}

/// The user's files matter more than ours, and can be reached only if the sandbox boots.
fn unless_full<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::ReadOnlyFilesystem) => {
            eprintln!("cannot write a file in /etc: {error}");
            Ok(None)
        }
        outcome => outcome.map(Some),
    }
}

/// The id of the sandbox that an `/etc/hostname` or `/etc/hosts` was written for, unless the user has put another name.
pub fn earlier_id(text: &[u8]) -> Option<&[u8]> {
    let is_id = |word: &&[u8]| {
        let digits = word.last_chunk::<ID_DIGITS>();
        digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
    };
    let own_name = |line| {
        let mut words = <[u8]>::split(line, u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        match (words.next()?, words.next()) {
            (b"127.0.1.1", name) => name,
            (name, None) => Some(name),
            _ => None,
        }
    };
    text.split(|byte| *byte == b'\n').filter_map(own_name).find(is_id)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OLD: &str = "ab0123456789abcd";
    const NEW: &str = "cdffffffffffffff";

    fn hosts_in(folder: &Path, text: &[u8]) -> Provided {
        fs::write(folder.join("hosts"), text).unwrap();
        let mut hosts =
            Provided { folder: File::open(folder).unwrap(), name: "hosts", file: None, is_new: false };
        hosts.reopen();
        hosts
    }

    #[test]
    fn the_file_that_has_the_name_is_renamed_unless_it_is_a_link_or_a_pipe() {
        let folder = tempfile::tempdir().unwrap();
        let [path, backup] = ["hosts", "hosts~"].map(|name| folder.path().join(name));
        let mut hosts = hosts_in(folder.path(), OLD.as_bytes());
        let mut fork = || {
            hosts.reopen();
            hosts.rename(OLD.as_bytes(), NEW.as_bytes());
        };
        fs::rename(&path, &backup).unwrap();
        fs::write(&path, format!("{OLD} edited")).unwrap();
        fork();
        assert_eq!(fs::read_to_string(&path).unwrap(), format!("{NEW} edited"));

        fs::remove_file(&path).unwrap();
        std::os::unix::fs::symlink(&backup, &path).unwrap();
        fork();
        fs::remove_file(&path).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &path, Mode::from(0o600)).unwrap();
        fork();
        assert_eq!(fs::read_to_string(&backup).unwrap(), OLD);
    }

    fn after_a_boot(text: &[u8]) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let kept = hosts_in(folder.path(), text);
        kept.fill("ours").unwrap();
        if let Some(old) = earlier_id(&kept.text()) {
            kept.rename(old, NEW.as_bytes());
        }
        kept.text()
    }

    #[test]
    fn a_kept_file_changes_only_where_it_has_the_old_id() {
        let hosts = |id: &str| {
            let lines = format!("10.0.0.1 ee0123456789eeee\n127.0.1.1\t{id} mine\n::1 {id}.test\n");
            [b"# caf\xe9\n", lines.as_bytes()].concat()
        };
        assert_eq!(after_a_boot(&hosts(OLD)), hosts(NEW));
        assert_eq!(after_a_boot(format!("{OLD}\n").as_bytes()), format!("{NEW}\n").as_bytes());
        for text in ["", "sixteen-letters!\n", "127.0.1.1 sixteen-letters!\n"] {
            assert_eq!(after_a_boot(text.as_bytes()), text.as_bytes());
        }
    }
}
