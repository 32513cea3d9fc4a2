use super::archive::Writer;
use super::placement::{Found, Placement, place};
use super::*;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;
use tar::EntryType::{self, *};
use tar::Header;

const END: &[u8] = &[0; 1024];

/// Bytes that no honest writer would agree to produce. `data` is a link's target, or else the content.
fn record(kind: EntryType, name: &str, data: &str) -> Vec<u8> {
    let (target, content) = if matches!(kind, Symlink | Link) { (data, "") } else { ("", data) };
    let mut bytes = [&header(kind, name, target, content.len() as u64)[..], content.as_bytes()].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

fn header(kind: EntryType, name: &str, target: &str, size: u64) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
    header.set_entry_type(kind);
    header.set_mode(0o7777);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().into()
}

/// An archive with a root folder before these.
fn rooted(records: &[Vec<u8>]) -> Vec<u8> {
    [&record(Directory, "root/", ""), &records.concat(), END].concat()
}

fn pax(key: &str, value: &str) -> Vec<u8> {
    record(XHeader, "pax", &format!("{:05} {key}={value}\n", key.len() + value.len() + 8))
}

/// Each path's mode, time, and content or target.
fn survey(folder: &Path) -> BTreeMap<PathBuf, (u32, i64, Vec<u8>)> {
    let mut found = BTreeMap::new();
    let mut left = vec![folder.to_owned()];
    while let Some(path) = left.pop() {
        let about = path.symlink_metadata().unwrap();
        let mut content = Vec::new();
        if about.is_dir() {
            left.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if about.is_symlink() {
            content = fs::read_link(&path).unwrap().as_os_str().as_bytes().into();
        } else {
            assert!(about.is_file(), "{path:?}");
            content = fs::read(&path).unwrap();
        }
        found.insert(path.strip_prefix(folder).unwrap().into(), (about.mode(), about.mtime(), content));
    }
    found
}

/// A destination that has links to a folder beside it. It lies deep enough that a wrong `..` stays in sight.
struct Scene {
    top: tempfile::TempDir,
    inside: PathBuf,
}

impl Scene {
    fn new() -> Self {
        let top = tempfile::tempdir().unwrap();
        let [inside, outside] = ["inside", "outside"].map(|name| top.path().join("1/2/3/4").join(name));
        [&inside, &outside].into_iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
        fs::write(outside.join("secret"), "secret").unwrap();
        fs::write(inside.join("old"), "old").unwrap();
        symlink(&outside, inside.join("door")).unwrap();
        symlink(outside.join("secret"), inside.join("soft")).unwrap();
        fs::hard_link(outside.join("secret"), inside.join("hard")).unwrap();
        Self { top, inside }
    }

    /// Whatever the outcome, nothing outside has changed, and nothing inside is privileged or half made.
    fn extract(&self, archive: &[u8], name: Option<&str>) -> Result<(), String> {
        let outside = || {
            let mut all = survey(self.top.path());
            all.retain(|path, _| !self.top.path().join(path).starts_with(&self.inside));
            (all, self.inside.metadata().unwrap().mode())
        };
        let before = outside();
        let outcome =
            extract::extract(archive, File::open(&self.inside).unwrap().as_fd(), name.map(str::as_bytes));
        assert_eq!(outside(), before);
        for (path, (mode, ..)) in survey(&self.inside) {
            assert!(mode & 0o7000 == 0 && !path.to_string_lossy().contains(".brood-"), "{path:?}");
        }
        outcome.map_err(|error| format!("{error:#}"))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.inside.join(name)).unwrap()
    }
}

#[track_caller]
fn refused(records: &[Vec<u8>], reason: &str) {
    let message = Scene::new().extract(&rooted(records), None).unwrap_err();
    assert!(
        message.contains(reason) && message.len() < 1000 && !message.contains(char::is_control),
        "{message}"
    );
}

#[test]
fn a_colon_means_a_sandbox_only_before_any_slash() {
    let parse = |text| Location::parse(Path::new(text)).unwrap();
    assert_eq!(parse("-"), Location::Stream);
    assert_eq!(parse("id:/a:b"), Location::Guest { id: "id", path: "/a:b" });
    for text in ["a", "./a:b", "/a:b", "a/b:c", ".a:b", ":a", "./-"] {
        assert_eq!(parse(text), Location::Local(Path::new(text)));
    }
}

#[test]
fn things_go_where_docker_puts_them() {
    use Found::*;
    for (source, is_folder, destination, found, expected) in [
        ("a/f", false, "new", Nothing, Some((".", Some("new")))),
        ("a/f", false, "new/", Nothing, None),
        ("a/f", false, "/b/old", File, Some(("/b/", Some("old")))),
        ("a/f", false, "b", Folder, Some(("b", Some("f")))),
        ("a/d", true, "/new/", Nothing, Some(("/", Some("new")))),
        ("a/d/.", true, "new", Nothing, Some((".", Some("new")))),
        ("a/d", true, "new/.", Nothing, None),
        ("a/d", true, "old", File, None),
        ("a/d//", true, "b", Folder, Some(("b", Some("d")))),
        ("a/d/.", true, "b", Folder, Some(("b", None))),
        ("a/..", true, "b", Folder, Some(("b", None))),
        ("/", true, "b", Folder, Some(("b", None))),
    ] {
        let expected = expected
            .map(|(folder, name)| Placement { folder: folder.as_bytes(), name: name.map(str::as_bytes) });
        let placed = place(source.as_bytes(), is_folder, destination.as_bytes(), found).ok();
        assert_eq!(placed, expected, "{source} to {destination}");
    }
}

#[test]
fn a_tree_comes_back_as_it_was_and_other_readers_agree() {
    let from = Scene::new();
    let to = Scene::new();
    let other = Scene::new();
    let deep = from.inside.join("d".repeat(255)).join("new\nline");
    fs::create_dir_all(&deep).unwrap();
    fs::write(deep.join(OsStr::from_bytes(b"\xff -")), [7; 513]).unwrap();
    fs::write(deep.join("empty"), "").unwrap();
    symlink("./a//".repeat(40), deep.join("link")).unwrap();
    fs::set_permissions(from.inside.join("old"), Permissions::from_mode(0o501)).unwrap();
    File::open(&deep).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();

    let mut archive = Vec::new();
    let mut renamed = Vec::new();
    let mut writer = Writer(&mut archive);
    upload::pack(&mut writer, &from.inside, b"root", 0, &Progress::new(true)).unwrap();
    writer.finish().unwrap();
    to.extract(&archive, Some("copy")).unwrap();
    assert_eq!(survey(&to.inside.join("copy")), survey(&from.inside));

    download::rename(&archive[..], b"copy", &mut renamed).unwrap();
    tar::Archive::new(&renamed[..]).unpack(&other.inside).unwrap();
    let contents =
        |path: &Path| Vec::from_iter(survey(path).into_iter().map(|(path, (.., content))| (path, content)));
    assert_eq!(contents(&other.inside.join("copy")), contents(&from.inside));
}

#[test]
fn a_name_cannot_leave_the_root() {
    for name in
        ["root/../outside/x", "root/..", "/root/x", "../x", "rooted/x", "root//x", "root/./x", "", "\x1b[2J"]
    {
        refused(&[record(Regular, name, "x")], "within the copy");
        refused(&[pax("path", name), record(Regular, "root/x", "x")], "within the copy");
        refused(&[record(GNULongName, "long", name), record(Regular, "root/x", "x")], "within the copy");
    }
    refused(&[pax("path", "root/..\0x"), record(Regular, "root/x", "x")], "within the copy");
}

#[test]
fn no_link_is_followed_whoever_made_it() {
    refused(&[record(Regular, "root/door/x", "x")], "not a folder");
    refused(&[record(Directory, "root/door", "")], "not a folder");
    refused(&[record(Symlink, "root/new", "../outside"), record(Regular, "root/new/x", "x")], "not a folder");
    refused(
        &[record(Directory, "root/new", ""), record(Symlink, "root/new", "../outside")],
        "replace a folder",
    );
    refused(&[record(Symlink, "root", "../outside")], "outside a root folder");

    let scene = Scene::new();
    let root_link = [&record(Symlink, "root", "../outside"), &record(Regular, "root/x", "x"), END].concat();
    assert!(scene.extract(&root_link, Some("new")).unwrap_err().contains("outside a root folder"));
    assert!(scene.extract(&root_link, None).unwrap_err().contains("not a folder"));
    assert!(scene.extract(&rooted(&[]), Some("door")).unwrap_err().contains("not a folder"));

    scene
        .extract(&rooted(&[record(Regular, "root/soft", "1"), record(Regular, "root/hard", "2")]), None)
        .unwrap();
    assert_eq!([scene.read("soft"), scene.read("hard")], ["1", "2"]);
}

#[test]
fn only_files_folders_and_symbolic_links_are_made() {
    for kind in [Link, Char, Block, Fifo, GNUSparse, XGlobalHeader] {
        refused(&[record(kind, "root/x", "../outside/secret")], "not a plain file");
    }
    refused(&[pax("GNU.sparse.realsize", "99999999999"), record(Regular, "root/x", "")], "not a plain file");
    refused(&[record(Directory, "root/x", "content")], "not a plain file");
}

#[test]
fn headers_names_and_depth_are_bounded() {
    for kind in [GNULongName, GNULongLink, XHeader] {
        refused(&[header(kind, "huge", "", u64::MAX)], "headers are over");
        refused(&vec![record(kind, "endless", ""); 200], "headers are over");
    }
    for path in ["n".repeat(256), "d/".repeat(257), format!("{}/", "d".repeat(200)).repeat(21)] {
        refused(&[pax("path", &format!("root/{path}")), record(Directory, "root/x", "")], "the limits are");
    }
    refused(&[record(XHeader, "pax", "0 path=x\n")], "damaged pax header");
    refused(&[vec![1; 512]], "damaged header");
    refused(&[header(Regular, "root/x", "", u64::MAX)], "cut short");
}

#[test]
fn a_cut_anywhere_fails_and_leaves_a_whole_file() {
    let new = "n".repeat(700);
    let archive = rooted(&[record(Regular, "root/old", &new)]);
    let scene = Scene::new();
    for cut in (0..archive.len() - 512).step_by(64) {
        assert!(scene.extract(&archive[..cut], None).unwrap_err().contains("cut short"), "at {cut}");
        assert_eq!(scene.read("old"), if cut < 1024 + new.len() { "old" } else { &new }, "at {cut}");
    }
}

#[test]
fn a_file_that_shrinks_on_its_way_in_fails_and_one_that_grows_does_not() {
    let scene = Scene::new();
    let path = scene.inside.join("old");
    for (new, expected) in [("o", Err(archive::SHRANK.to_owned())), ("older", Ok("older".to_owned()))] {
        fs::write(&path, "old").unwrap();
        let file = upload::Whole::open(&path).unwrap();
        fs::write(&path, new).unwrap();
        assert_eq!(io::read_to_string(file).map_err(|error| error.to_string()), expected);
    }
}

fn any_record() -> impl Strategy<Value = Vec<u8>> {
    // Few names, and mostly good ones, so that entries meet each other before one is refused.
    let name = prop_oneof![
        12 => select(&["a", "b"][..]),
        3 => select(&["door", "soft", "hard", "old", "secret"][..]),
        1 => select(&["..", ".", "", "outside"][..]),
    ];
    let names = prop_oneof![3 => Just(1), 1 => 0..4usize]
        .prop_flat_map(move |n| prop::collection::vec(name.clone(), n));
    let kind =
        prop_oneof![15 => select(&[Regular, Directory, Symlink][..]), 1 => select(&[Link, Fifo, Char][..])];
    let target =
        select(&["..", "../..", "../outside", "../../outside", "../outside/secret", "door", "a", "."][..]);
    (kind, names, target, any::<bool>()).prop_map(|(kind, names, target, extended)| {
        let path = [&["root"][..], &names].concat().join("/");
        let data = if kind == Directory { "" } else { target };
        match extended {
            true => [pax("path", &path), record(kind, "root/decoy", data)].concat(),
            false => record(kind, &path, data),
        }
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// What one archive leaves is the ground for the next. [`Scene::extract`] has the assertions.
    #[test]
    fn no_run_of_archives_reaches_outside(
        archives in prop::collection::vec(
            (prop::collection::vec(any_record(), 1..8), select(&[None, None, Some("a")][..]), 0..16_000usize),
            1..5,
        ),
    ) {
        let scene = Scene::new();
        for (records, name, cut) in archives {
            let archive = rooted(&records);
            let outcome = scene.extract(&archive[..cut.min(archive.len())], name);
            prop_assert!(outcome.is_err() || cut >= archive.len() - 512, "a cut went unnoticed");
        }
    }
}
