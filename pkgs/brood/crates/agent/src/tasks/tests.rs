//! Copies that are cut off, and files that change under them.

use super::{files, pack::pack, unpack::unpack};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use tar::{Builder, EntryType, Header};

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

/// The text is a link's target, or else the content.
fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    for (kind, name, text) in entries {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_entry_type(*kind);
        header.set_mode(0o750);
        header.set_mtime(1234);
        let content = if kind.is_file() { text } else { "" };
        if kind.is_symlink() || kind.is_hard_link() {
            header.set_link_name(text).unwrap();
        }
        header.set_size(content.len() as u64);
        header.set_cksum();
        tar.append(&header, content.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

#[test]
fn a_tar_that_is_cut_anywhere_fails_and_leaves_whole_files() {
    let new = "n".repeat(700);
    let tar = archive(&[(EntryType::Regular, "a", &new), (EntryType::Regular, "b", "b")]);
    let folder = tempfile::tempdir().unwrap();
    let first = folder.path().join("a");
    fs::write(&first, "old").unwrap();
    for cut in (0..tar.len() - 512).step_by(64) {
        let error = unpack(text(folder.path()), &tar[..cut]).unwrap_err();
        assert!(error.to_string().contains("cut short"), "at {cut}: {error}");
        assert_eq!(fs::read_to_string(&first).unwrap(), if cut < 512 + new.len() { "old" } else { &new });
        assert_eq!(names(folder.path()), if cut <= 2048 { &["a"][..] } else { &["a", "b"] }, "at {cut}");
    }
    unpack(text(folder.path()), &tar[..]).unwrap();
}

#[test]
fn a_tar_keeps_its_links_modes_and_times_and_replaces_what_is_there() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    fs::write(path("link"), "a file").unwrap();
    let tar = archive(&[
        (EntryType::Directory, "./d/", ""),
        (EntryType::Symlink, "link", "d"),
        (EntryType::Regular, "/d/file", "one"),
        (EntryType::Regular, "link/new/file", "two"),
        (EntryType::Link, "hard", "d/file"),
    ]);
    unpack(text(folder.path()), &tar[..]).unwrap();
    assert_eq!(names(folder.path()), ["d", "hard", "link"]);
    assert_eq!(["hard", "d/new/file"].map(|name| fs::read_to_string(path(name)).unwrap()), ["one", "two"]);
    for name in ["d", "d/file"] {
        let about = path(name).metadata().unwrap();
        assert_eq!((about.mode() & 0o7777, about.mtime()), (0o750, 1234), "{name}");
    }
}

#[test]
fn a_sparse_file_keeps_its_length_and_its_holes() {
    let mut header = Header::new_gnu();
    header.set_entry_type(EntryType::GNUSparse);
    header.set_mode(0o644);
    header.set_size(512);
    let gnu = header.as_gnu_mut().unwrap();
    gnu.set_real_size(8 << 20);
    for (part, (offset, length)) in gnu.sparse.iter_mut().zip([(1 << 20, 512), (8 << 20, 0)]) {
        part.set_offset(offset);
        part.set_length(length);
    }
    let mut tar = Builder::new(Vec::new());
    tar.append_data(&mut header, "file", &[7; 512][..]).unwrap();
    let folder = tempfile::tempdir().unwrap();
    unpack(text(folder.path()), &tar.into_inner().unwrap()[..]).unwrap();

    let mut expected = vec![0; 8 << 20];
    expected[1 << 20..][..512].fill(7);
    let file = folder.path().join("file");
    assert!(fs::read(&file).unwrap() == expected);
    assert!(file.metadata().unwrap().blocks() * 512 < 1 << 20);
}

#[test]
fn a_name_that_leads_outside_the_folder_fails_the_copy() {
    let top = tempfile::tempdir().unwrap();
    let inside = top.path().join("inside");
    fs::create_dir(&inside).unwrap();
    symlink("..", inside.join("up")).unwrap();
    for name in ["../file", "up/file", "up/new/file"] {
        assert!(unpack(text(&inside), &archive(&[(EntryType::Regular, name, "x")])[..]).is_err(), "{name}");
        assert_eq!(names(top.path()), ["inside"]);
    }
}

/// Gives the file another length once the first of its bytes have been sent.
struct Resizing {
    file: File,
    length: u64,
    sent: Vec<u8>,
}

impl Write for Resizing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.contains(&b'!') {
            self.file.set_len(self.length)?;
        }
        self.sent.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_file_that_shrinks_fails_its_copy_and_one_that_grows_does_not() {
    const SIZE: usize = 1 << 20;
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    for send in [files::read, pack] {
        for (length, is_whole) in [(0, false), (SIZE - 1, false), (SIZE + 1, true)] {
            fs::write(&path, vec![b'!'; SIZE]).unwrap();
            let file = File::options().write(true).open(&path).unwrap();
            let mut out = Resizing { file, length: length as u64, sent: Vec::new() };
            match send(text(&path), &mut out) {
                Ok(()) => assert!(is_whole, "{length}"),
                Err(error) => assert!(!is_whole && error.to_string().contains("shrank"), "{length}: {error}"),
            }
            assert_eq!(out.sent.iter().filter(|byte| **byte == b'!').count() == SIZE, is_whole);
        }
    }
}
