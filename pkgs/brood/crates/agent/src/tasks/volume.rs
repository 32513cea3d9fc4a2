//! Working on the files of one volume; see [`brood_wire::volume`].

use super::stream::{copy, send};
use super::{draft, export, files, survey};
use brood_wire::task::VolumeEntry;
use brood_wire::volume::{DEFAULT_OWNER, FileAccess, VolumeAction, VolumeTask};
use rustix::fs::{AtFlags, CWD, StatVfsMountFlags, fstatvfs, linkat, syncfs};
use rustix::io::Errno;
use std::fs::{self, File, Permissions};
use std::io::{Error, ErrorKind, Read, Result, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, fchown};
use std::path::Path;

const FILE_MODE: u32 = 0o644;
const FOLDER_MODE: u32 = 0o755;
const EXT4_ROOT_INODE: u64 = 2;

pub fn perform(task: &VolumeTask, input: &mut impl Read, out: &mut impl Write) -> Result<()> {
    // This error has no errno, so that nobody takes it for a missing file.
    let lost = |error| Error::other(format!("the volume cannot be reached at {}: {error}", task.mount_path));
    let descriptors = File::open("/proc/self/fd").map_err(lost)?;
    let _view = enter(task).map_err(lost)?;
    // Opened now, so that it hears of every write error from here on.
    let root = File::open("/")?;
    // Only a mount for writing takes away the folder that formatting has left.
    if fstatvfs(&root)?.f_flag.contains(StatVfsMountFlags::RDONLY) && is_new_volume("/".as_ref())? {
        return read_as_empty(task.action, task.path.as_ref(), out);
    }
    act(task.action, &task.path, &descriptors, input, out)?;
    if task.action.is_change() {
        syncfs(root)?;
    }
    Ok(())
}

/// Whether it has only the empty `lost+found` that formatting leaves.
pub fn is_new_volume(root: &Path) -> Result<bool> {
    // A second name is enough to tell that it has more.
    let first_names = fs::read_dir(root)?.take(2).map(|entry| Ok(entry?.file_name()));
    let first_names = first_names.collect::<Result<Vec<_>>>()?;
    if first_names != ["lost+found"] {
        return Ok(false);
    }
    let lost_and_found = fs::read_dir(root.join("lost+found"));
    Ok(lost_and_found.is_ok_and(|entries| entries.count() == 0))
}

fn read_as_empty(action: VolumeAction, path: &Path, out: &mut impl Write) -> Result<()> {
    match action {
        _ if action.is_change() => Err(Errno::ROFS.into()),
        _ if path != Path::new("/") => Err(Errno::NOENT.into()),
        VolumeAction::List { .. } => Ok(()),
        VolumeAction::Describe => send(out, &describe(path)?),
        _ => Err(not_a_file()),
    }
}

/// Makes the volume this process's root. Root in the sandbox may have mounted something else in its place.
fn enter(task: &VolumeTask) -> Result<OwnedFd> {
    let device = fs::metadata(format!("/dev/vd{}", char::from(b'c' + task.index)))?;
    let view = export::confine(&task.mount_path)?;
    let root = fs::metadata("/")?;
    if root.dev() != device.rdev() || root.ino() != EXT4_ROOT_INODE {
        return Err(Error::other("it is no longer mounted there"));
    }
    Ok(view)
}

/// `descriptors` is `/proc/self/fd`. No path leads to it once the volume is this process's root.
fn act(
    action: VolumeAction,
    path: &str,
    descriptors: &File,
    input: &mut impl Read,
    out: &mut impl Write,
) -> Result<()> {
    let place = Path::new(path);
    match action {
        VolumeAction::Describe => send(out, &describe(place).map_err(as_missing)?),
        VolumeAction::List { depth } => survey::send_tree(place.into(), depth, describe, out),
        // A pipe would never end, and a device is not the volume's.
        VolumeAction::Read if !place.metadata().map_err(as_missing)?.is_file() => Err(not_a_file()),
        VolumeAction::Read => files::read(path, out),
        VolumeAction::Write { access, force } => write(place, access, force, descriptors, input),
        VolumeAction::MakeFolder { force: true, .. } if place.is_dir() => Ok(()),
        VolumeAction::MakeFolder { access, force } => {
            if force {
                make_parents(place, access)?;
            }
            make_folder(place, access)
        }
        VolumeAction::SetAccess(access) => set_access(place, access).map_err(as_missing),
        VolumeAction::Remove => files::remove(path, true).map_err(as_missing),
    }
}

/// Reports a path that leads through a file as missing, like any other that does not exist.
fn as_missing(error: Error) -> Error {
    if error.kind() == ErrorKind::NotADirectory { Errno::NOENT.into() } else { error }
}

fn not_a_file() -> Error {
    Error::other("it is not a regular file")
}

fn describe(path: &Path) -> Result<VolumeEntry> {
    let times = path.symlink_metadata()?;
    let ms = |seconds: i64, nanos: i64| seconds.saturating_mul(1000).saturating_add(nanos / 1_000_000);
    Ok(VolumeEntry {
        path: path.to_string_lossy().into(),
        about: files::describe(path, false)?,
        accessed_ms: ms(times.atime(), times.atime_nsec()),
        changed_ms: ms(times.ctime(), times.ctime_nsec()),
    })
}

/// The file gets its name only once it is on the disk, so even a power cut leaves the old one or the new one whole.
fn write(
    path: &Path,
    access: FileAccess,
    force: bool,
    descriptors: &File,
    input: &mut impl Read,
) -> Result<()> {
    let path = &fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let old = path.metadata().ok();
    match &old {
        Some(old) if !old.is_file() => return Err(not_a_file()),
        Some(_) if !force => return Err(Errno::EXIST.into()),
        None if force => make_parents(path, access)?,
        _ => {}
    }
    let mut file = draft::create(path.parent().ok_or(Errno::ISDIR)?)?;
    copy(input, &mut file)?;
    let uid = old.as_ref().map_or(DEFAULT_OWNER, |old| old.uid());
    let gid = old.as_ref().map_or(DEFAULT_OWNER, |old| old.gid());
    let mode = old.as_ref().map_or(FILE_MODE, |old| old.mode());
    fchown(&file, Some(access.uid.unwrap_or(uid)), Some(access.gid.unwrap_or(gid)))?;
    file.set_permissions(Permissions::from_mode(access.mode.unwrap_or(mode)))?;
    file.sync_all()?;
    let number = file.as_raw_fd().to_string();
    let link = |name: &Path| Ok(linkat(descriptors, &number, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    if force { draft::replace(path, link) } else { link(path) }
}

/// The folders on the way get the owner of what they lead to, but not its mode.
fn make_parents(path: &Path, access: FileAccess) -> Result<()> {
    let missing: Vec<_> = path.ancestors().skip(1).take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        match make_folder(folder, FileAccess { mode: None, ..access }) {
            // Another call has just made it.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => made?,
        }
    }
    Ok(())
}

fn make_folder(path: &Path, FileAccess { uid, gid, mode }: FileAccess) -> Result<()> {
    fs::create_dir(path)?;
    let owner = Some(DEFAULT_OWNER);
    set_access(path, FileAccess { uid: uid.or(owner), gid: gid.or(owner), mode: mode.or(Some(FOLDER_MODE)) })
}

fn set_access(path: &Path, FileAccess { uid, gid, mode }: FileAccess) -> Result<()> {
    // A change of owner clears the setuid bit, so it comes first, and only if it is asked for.
    if uid.is_some() || gid.is_some() {
        chown(path, uid, gid)?;
    }
    mode.map_or(Ok(()), |mode| fs::set_permissions(path, Permissions::from_mode(mode)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_wire::frame::Decoder;
    use tempfile::TempDir;

    /// The tests may not be root's, so what they make stays theirs.
    fn ours(mode: Option<u32>) -> FileAccess {
        let uid = Some(rustix::process::getuid().as_raw());
        FileAccess { uid, gid: Some(rustix::process::getgid().as_raw()), mode }
    }

    fn run(folder: &TempDir, name: &str, action: VolumeAction, mut input: impl Read) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        let path = folder.path().join(name);
        act(action, path.to_str().unwrap(), &File::open("/proc/self/fd")?, &mut input, &mut out)?;
        Ok(out)
    }

    fn failure(folder: &TempDir, name: &str, action: VolumeAction) -> ErrorKind {
        run(folder, name, action, &b""[..]).unwrap_err().kind()
    }

    #[test]
    fn a_write_replaces_a_file_only_by_force_and_only_whole_and_keeps_its_mode() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("a/b");
        let write = |mode, force| VolumeAction::Write { access: ours(mode), force };
        assert_eq!(failure(&folder, "a/b", write(None, false)), ErrorKind::NotFound);
        run(&folder, "a/b", write(Some(0o600), true), &b"old"[..]).unwrap();
        assert_eq!(failure(&folder, "a/b", write(None, false)), ErrorKind::AlreadyExists);
        assert_eq!(failure(&folder, "a", write(None, true)), ErrorKind::Other);

        let unreadable = File::open(folder.path()).unwrap();
        run(&folder, "a/b", write(None, true), b"cut off".chain(unreadable)).unwrap_err();
        assert_eq!(fs::read(&file).unwrap(), b"old");
        run(&folder, "a/b", write(None, true), &b"new"[..]).unwrap();
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(file.metadata().unwrap().mode() & 0o7777, 0o600);
        assert_eq!(fs::read_dir(folder.path().join("a")).unwrap().count(), 1);
    }

    #[test]
    fn a_listing_stops_at_its_depth_and_at_links() {
        let folder = tempfile::tempdir().unwrap();
        let make = |force| VolumeAction::MakeFolder { access: ours(None), force };
        assert_eq!(failure(&folder, "a/b/c", make(false)), ErrorKind::NotFound);
        run(&folder, "a/b/c", make(true), &b""[..]).unwrap();
        assert_eq!(failure(&folder, "a/b/c", make(false)), ErrorKind::AlreadyExists);
        std::os::unix::fs::symlink("a", folder.path().join("link")).unwrap();

        let mut decoder = Decoder::default();
        decoder.push(&run(&folder, "", VolumeAction::List { depth: 2 }, &b""[..]).unwrap());
        let entries = std::iter::from_fn(|| decoder.pop::<VolumeEntry>().unwrap());
        let mut names: Vec<_> = entries.map(|entry| entry.about.name).collect();
        names.sort();
        assert_eq!(names, ["a", "b", "link"]);
    }

    #[test]
    fn a_volume_that_was_never_mounted_for_writing_is_empty() {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("lost+found")).unwrap();
        assert!(is_new_volume(folder.path()).unwrap());
        fs::write(folder.path().join("lost+found/file"), "").unwrap();
        assert!(!is_new_volume(folder.path()).unwrap());

        let mut out = Vec::new();
        read_as_empty(VolumeAction::List { depth: 1 }, "/".as_ref(), &mut out).unwrap();
        let hidden = read_as_empty(VolumeAction::Describe, "/lost+found".as_ref(), &mut out);
        assert_eq!(hidden.unwrap_err().kind(), ErrorKind::NotFound);
        assert!(out.is_empty());
    }

    #[test]
    fn a_pipe_is_not_read_and_nothing_lies_below_it() {
        let folder = tempfile::tempdir().unwrap();
        rustix::fs::mkfifoat(CWD, folder.path().join("pipe"), 0o600.into()).unwrap();
        assert_eq!(failure(&folder, "pipe", VolumeAction::Read), ErrorKind::Other);
        assert_eq!(failure(&folder, "pipe/below", VolumeAction::Describe), ErrorKind::NotFound);
    }
}
