//! Packing the folder that a Dockerfile copies from.

use anyhow::{Context, Result, ensure};
use brood_dockerfile::Ignore;
use rustix::fs::{Mode, OFlags, major, minor};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use tar::{Builder, EntryType, Header};

/// Writes a tar of what `root` holds, each folder before its contents and those in the order of their bytes.
pub fn pack(root: &Path, ignore: &Ignore, out: impl Write) -> Result<()> {
    let mut tar = Builder::new(out);
    let unreadable = |name: &Path| format!("cannot read {:?}", root.join(name));
    let mut waiting = children(root, Path::new("")).with_context(|| format!("cannot read {root:?}"))?;
    // Excluded folders above the entry in hand. They go in only once something below them does.
    let mut deferred: Vec<PathBuf> = Vec::new();
    while let Some((name, is_folder)) = waiting.pop() {
        deferred.retain(|folder| name.starts_with(folder));
        let text = name.to_string_lossy();
        let excluded = ignore.excludes(&text);
        if is_folder && (!excluded || ignore.may_include_below(&text)) {
            match children(root, &name) {
                // A folder is often excluded because it is somebody else's, such as a database's.
                Err(error) if excluded && error.kind() == ErrorKind::PermissionDenied => {}
                found => waiting.extend(found.with_context(|| unreadable(&name))?),
            }
        }
        deferred.push(name);
        if !excluded {
            for name in deferred.drain(..) {
                add(&mut tar, &root.join(&name), &name).with_context(|| unreadable(&name))?;
            }
        }
    }
    Ok(tar.into_inner()?.flush()?)
}

/// The last first, each with whether it is a folder.
fn children(root: &Path, folder: &Path) -> io::Result<Vec<(PathBuf, bool)>> {
    let mut children = Vec::new();
    for entry in fs::read_dir(root.join(folder))? {
        let entry = entry?;
        let kind = entry.file_type()?;
        if !kind.is_socket() {
            children.push((folder.join(entry.file_name()), kind.is_dir()));
        }
    }
    children.sort_by(|(a, _), (b, _)| b.as_os_str().cmp(a.as_os_str()));
    Ok(children)
}

fn add(tar: &mut Builder<impl Write>, path: &Path, name: &Path) -> Result<()> {
    let about = path.symlink_metadata()?;
    let kind = match about.file_type() {
        kind if kind.is_dir() => EntryType::Directory,
        kind if kind.is_symlink() => EntryType::Symlink,
        kind if kind.is_fifo() => EntryType::Fifo,
        kind if kind.is_char_device() => EntryType::Char,
        kind if kind.is_block_device() => EntryType::Block,
        _ => EntryType::Regular,
    };
    let mut header = header(kind, if kind.is_file() { about.len() } else { 0 });
    header.set_mode(about.mode() & 0o7777);
    header.set_mtime(about.mtime().try_into().unwrap_or(0));
    header.set_device_major(major(about.rdev()))?;
    header.set_device_minor(minor(about.rdev()))?;
    spell(tar, &mut header.as_old_mut().name, name, EntryType::GNULongName)?;
    if kind.is_symlink() {
        spell(tar, &mut header.as_old_mut().linkname, &fs::read_link(path)?, EntryType::GNULongLink)?;
    }
    header.set_cksum();
    if !kind.is_file() {
        return Ok(tar.append(&header, io::empty())?);
    }
    // It may have become a link or a pipe meanwhile.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
    add_content(tar, &header, File::from(rustix::fs::open(path, flags, Mode::empty())?))
}

fn add_content(tar: &mut Builder<impl Write>, header: &Header, content: impl Read) -> Result<()> {
    let mut content = content.take(header.size()?);
    tar.append(header, &mut content)?;
    let is_whole = content.limit() == 0 && content.into_inner().read(&mut [0])? == 0;
    ensure!(is_whole, "its size changed while it was read; build again, or list it in .dockerignore");
    Ok(())
}

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

/// The tar crate's own setters tidy a link's target, and refuse some long names that are not UTF-8.
fn spell(tar: &mut Builder<impl Write>, field: &mut [u8], name: &Path, long: EntryType) -> io::Result<()> {
    let name = name.as_os_str().as_bytes();
    field.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
    if name.len() <= field.len() {
        return Ok(());
    }
    let mut header = header(long, name.len() as u64 + 1);
    header.as_old_mut().name[..13].copy_from_slice(b"././@LongLink");
    header.set_cksum();
    tar.append(&header, name.chain(&[0][..]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ffi::OsStr;
    use std::fs::Permissions;
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::os::unix::net::UnixListener;
    use std::time::{Duration, UNIX_EPOCH};
    use tempfile::TempDir;

    fn folder(files: &[&str]) -> TempDir {
        let root = tempfile::tempdir().unwrap();
        for name in files {
            fs::create_dir_all(root.path().join(name).parent().unwrap()).unwrap();
            fs::write(root.path().join(name), name).unwrap();
        }
        root
    }

    /// Its name, header, and content or target.
    type Entry = (Vec<u8>, Header, Vec<u8>);

    fn packed(root: &Path, ignore: &str) -> Result<Vec<Entry>> {
        let mut bytes = Vec::new();
        pack(root, &Ignore::parse(ignore).unwrap(), &mut bytes)?;
        let mut found = Vec::new();
        for entry in tar::Archive::new(&bytes[..]).entries().unwrap() {
            let mut entry = entry.unwrap();
            let mut content = entry.link_name_bytes().unwrap_or_default().to_vec();
            entry.read_to_end(&mut content).unwrap();
            found.push((entry.path_bytes().to_vec(), entry.header().clone(), content));
        }
        Ok(found)
    }

    fn names(root: &TempDir, ignore: &str) -> String {
        let names = Vec::from_iter(packed(root.path(), ignore).unwrap().into_iter().map(|(name, ..)| name));
        String::from_utf8(names.join(&b' ')).unwrap()
    }

    #[test]
    fn entries_are_sorted_and_an_excluded_folder_appears_only_for_its_exceptions() {
        let root = folder(&["b/d/keep", "b/d/x", "b/c/x", "b-", "a.log", "Z", ".wh.x"]);
        assert_eq!(names(&root, ""), ".wh.x Z a.log b b/c b/c/x b/d b/d/keep b/d/x b-");
        assert_eq!(names(&root, "b\n*.log"), ".wh.x Z b-");
        assert_eq!(names(&root, "*\n!**/keep\n!b-"), "b b/d b/d/keep b-");
        assert_eq!(names(&root, "*\n!**/absent"), "");
    }

    #[test]
    fn modes_and_times_are_kept_and_owners_holes_and_sockets_are_not() {
        let root = folder(&[]);
        let file = File::create(root.path().join("file")).unwrap();
        file.set_len(1 << 20).unwrap();
        // Nix's sandbox forbids setuid and setgid, so a scenario checks those.
        file.set_permissions(Permissions::from_mode(0o1751)).unwrap();
        file.set_modified(UNIX_EPOCH + Duration::from_secs(1234)).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, root.path().join("pipe"), Mode::RUSR).unwrap();
        UnixListener::bind(root.path().join("socket")).unwrap();
        let [(_, file, content), (_, pipe, _)] = &packed(root.path(), "").unwrap()[..] else { panic!() };
        assert_eq!((file.entry_type(), pipe.entry_type()), (EntryType::Regular, EntryType::Fifo));
        assert_eq!([file.uid(), file.gid(), file.mtime()].map(Result::unwrap), [0, 0, 1234]);
        assert_eq!(file.mode().unwrap(), 0o1751);
        assert!(*content == vec![0; 1 << 20]);
    }

    #[test]
    fn names_and_targets_are_kept_byte_for_byte_and_no_link_is_followed() {
        let root = folder(&[]);
        let mut links = vec![(b"a".to_vec(), b"..//./".to_vec()), (b"b".to_vec(), b"/".to_vec())];
        links.extend([99, 100, 101, 255].map(|length| (vec![0xff; length], vec![0xfe; length])));
        for (name, target) in &links {
            symlink(OsStr::from_bytes(target), root.path().join(OsStr::from_bytes(name))).unwrap();
        }
        let found = packed(root.path(), "").unwrap().into_iter().map(|(name, _, target)| (name, target));
        assert_eq!(Vec::from_iter(found), links);
    }

    /// Root reads whatever the modes say, but not a path of over 4,095 bytes.
    #[test]
    fn what_cannot_be_read_is_named_unless_it_is_excluded() {
        let root = folder(&[&format!("folder/{}", "x".repeat(200))]);
        let mut long = root.path().as_os_str().to_owned();
        long.push("/.".repeat((4000 - long.len()) / 2));
        let error = format!("{:#}", packed(Path::new(&long), "").unwrap_err());
        assert!(error.starts_with("cannot read") && error.contains("/folder/xxx"), "{error}");
        assert_eq!(packed(Path::new(&long), "folder/x*").unwrap().len(), 1);
    }

    #[test]
    fn a_file_that_shrinks_or_grows_is_an_error() {
        let header = header(EntryType::Regular, 2);
        let added = ["a", "ab", "abc"]
            .map(|content| add_content(&mut Builder::new(io::sink()), &header, content.as_bytes()).is_ok());
        assert_eq!(added, [false, true, false]);
    }
}
