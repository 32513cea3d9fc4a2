//! Writes, their metadata, and what a watch sees of them.

use super::write::{Settings, write};
use super::{metadata, turns, watch};
use brood_wire::frame::Decoder;
use brood_wire::task::{Detailed, FileChange, Metadata, Notice};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

fn write_with(path: &Path, settings: Settings, mut input: impl Read) -> io::Result<()> {
    turns::prepare().unwrap();
    write(path.to_str().unwrap(), settings, &mut input)
}

fn put(path: &Path, text: &str) {
    write_with(path, Settings::default(), text.as_bytes()).unwrap();
}

fn put_with_metadata(path: &Path, text: &str, metadata: &Metadata) -> io::Result<()> {
    write_with(path, Settings { mode: None, metadata: Some(metadata) }, text.as_bytes())
}

fn one_key(key: &str, value: &str) -> Metadata {
    Metadata::from([(key.into(), value.into())])
}

fn mark(path: &Path) {
    setxattr(path, "user.mark", b"1", XattrFlags::empty()).unwrap();
}

fn is_marked(path: &Path) -> bool {
    getxattr(path, "user.mark", &mut [0; 1]).is_ok()
}

struct Broken;

impl Read for Broken {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("broken"))
    }
}

#[test]
fn a_file_keeps_its_inode_and_is_changed_only_by_a_whole_write() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    write_with(&path, Settings::default(), b"half".chain(Broken)).unwrap_err();
    assert!(!path.exists());

    write_with(&path, Settings { mode: Some(0o640), metadata: None }, &b"older"[..]).unwrap();
    mark(&path);
    let reader = File::open(&path).unwrap();
    let seen = || fs::read_to_string(super::draft::path_of(&reader)).unwrap();
    write_with(&path, Settings::default(), b"half".chain(Broken)).unwrap_err();
    assert_eq!(seen(), "older");
    for new in ["new", "longer than ever", ""] {
        put(&path, new);
        assert_eq!(seen(), new);
    }
    assert!(is_marked(&path));
    assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o640);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn a_running_program_is_replaced_and_its_successor_has_its_mode_and_xattrs() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("sh");
    // A copy by this process could still be open in another test's child, and so be busy.
    assert!(Command::new("cp").arg("/bin/sh").arg(&path).status().unwrap().success());
    mark(&path);
    let before = path.metadata().unwrap();
    let mut running =
        Command::new(&path).args(["-c", "read status; exit $status"]).stdin(Stdio::piped()).spawn().unwrap();
    put(&path, "new");
    running.stdin.take().unwrap().write_all(b"7\n").unwrap();
    assert_eq!(running.wait().unwrap().code(), Some(7));

    let after = path.metadata().unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), "new");
    assert_ne!(after.ino(), before.ino());
    assert_eq!(after.mode(), before.mode());
    assert!(is_marked(&path));
}

#[test]
fn a_loaded_library_is_replaced_but_a_mapped_file_of_data_is_not() {
    use rustix::mm::{MapFlags, ProtFlags, mmap};
    let folder = tempfile::tempdir().unwrap();
    for (name, old, keeps_inode) in [("library", "\x7fELF", false), ("data", "data", true)] {
        let path = folder.path().join(name);
        put(&path, old);
        let file = File::open(&path).unwrap();
        // SAFETY: the kernel picks an unused place for the mapping, and nothing reads it.
        unsafe { mmap(std::ptr::null_mut(), 4, ProtFlags::READ, MapFlags::PRIVATE, &file, 0) }.unwrap();
        put(&path, "new!");
        assert_eq!(fs::read_to_string(&path).unwrap(), "new!");
        assert_eq!(io::read_to_string(file).unwrap(), if keeps_inode { "new!" } else { old });
    }
}

#[test]
fn writers_that_race_leave_the_content_and_the_metadata_of_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    put(&path, "old");
    let content = |digit: usize| digit.to_string().repeat(digit << 19);
    for _ in 0..5 {
        std::thread::scope(|scope| {
            for digit in 1..=4 {
                let path = &path;
                let key = one_key(&digit.to_string(), "");
                scope.spawn(move || put_with_metadata(path, &content(digit), &key).unwrap());
            }
        });
        let keys: String = metadata::read(&path).into_keys().collect();
        assert!(fs::read_to_string(&path).unwrap() == content(keys.parse().unwrap()));
    }
}

#[test]
fn a_freeze_waits_for_a_copy_and_fails_if_that_does_not_end() {
    turns::prepare().unwrap();
    let copying = turns::wait_for(&tempfile::tempfile().unwrap()).unwrap();
    let mut standstill = turns::Standstill::default();
    assert!(standstill.begin(Duration::from_millis(10)).is_err());
    drop(copying);
    assert!(standstill.begin(Duration::from_mins(5)).is_ok());
}

#[test]
fn a_write_between_two_freezes_waits_for_the_thaw_and_fails_neither() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    put(&path, "old");
    std::thread::scope(|scope| {
        let mut standstill = turns::Standstill::default();
        assert!(standstill.begin(Duration::from_mins(5)).is_ok());
        scope.spawn(|| put(&path, "new"));
        std::thread::sleep(Duration::from_millis(50));
        assert!(standstill.begin(Duration::ZERO).is_ok());
        assert_eq!(fs::read_to_string(&path).unwrap(), "old");
        standstill.end();
    });
    assert_eq!(fs::read_to_string(&path).unwrap(), "new");
}

#[test]
fn metadata_is_replaced_as_a_whole_and_other_xattrs_stay() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    put_with_metadata(&path, "first", &one_key("a", "1")).unwrap();
    mark(&path);
    setxattr(&path, "user.e2b.binary", b"\xff", XattrFlags::empty()).unwrap();
    put(&path, "second");
    assert_eq!(metadata::read(&path), one_key("a", "1"));

    put_with_metadata(&path, "third", &one_key("b", "")).unwrap();
    assert_eq!(metadata::read(&path), one_key("b", ""));

    let error = put_with_metadata(&path, "fourth", &one_key("c", &"x".repeat(1 << 17))).unwrap_err();
    assert!(error.to_string().contains("no room"), "{error}");
    assert_eq!(metadata::read(&path), one_key("b", ""));
    assert_eq!(fs::read_to_string(&path).unwrap(), "third");

    put_with_metadata(&path, "fifth", &Metadata::new()).unwrap();
    assert_eq!(metadata::read(&path), Metadata::new());
    assert!(is_marked(&path));
    put_with_metadata("/dev/null".as_ref(), "", &one_key("a", "1")).unwrap_err();
}

/// The daemon's end of a watch that runs in a thread, until its folder is removed.
struct Watching {
    questions: io::PipeWriter,
    notices: io::PipeReader,
    decoder: Decoder,
}

impl Watching {
    fn begin(folder: &Path) -> Self {
        let (input, questions) = io::pipe().unwrap();
        let (mut notices, out) = io::pipe().unwrap();
        let input = File::from(OwnedFd::from(input));
        let mut out = File::from(OwnedFd::from(out));
        let folder = folder.to_str().unwrap().to_owned();
        std::thread::spawn(move || watch::watch_with_notices(&folder, true, true, &input, &mut out));
        notices.read_exact(&mut [0]).unwrap();
        Self { questions, notices, decoder: Decoder::default() }
    }

    fn catch_up(&mut self) -> Vec<(FileChange, Option<Box<Detailed>>)> {
        self.questions.write_all(&[0]).unwrap();
        let mut changes = Vec::new();
        loop {
            match self.decoder.pop().unwrap() {
                Some(Notice::CaughtUp) => return changes,
                Some(Notice::Change(event, entry)) => changes.push((event.kind, entry)),
                None => {
                    let mut byte = [0];
                    self.notices.read_exact(&mut byte).unwrap();
                    self.decoder.push(&byte);
                }
            }
        }
    }
}

#[test]
fn a_watch_has_told_every_change_when_it_has_caught_up() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let mut watching = Watching::begin(folder.path());
    assert!(matches!(watching.catch_up()[..], [(FileChange::Watching, None)]));

    put_with_metadata(&path, "text", &one_key("a", "1")).unwrap();
    let (kinds, entries): (Vec<_>, Vec<_>) = watching.catch_up().into_iter().unzip();
    assert_eq!(kinds, [FileChange::Created, FileChange::Attributes, FileChange::Written]);
    for detailed in entries.into_iter().map(Option::unwrap) {
        assert_eq!(detailed.entry.about.size, 4);
        assert_eq!(detailed.metadata, one_key("a", "1"));
    }

    put(&path, "new");
    let changes = watching.catch_up();
    assert!(!changes.is_empty() && changes.iter().all(|(kind, _)| *kind == FileChange::Written));

    fs::remove_file(&path).unwrap();
    fs::create_dir(&path).unwrap();
    assert!(matches!(watching.catch_up()[..], [(FileChange::Removed, None), (FileChange::Created, Some(_))]));
}
