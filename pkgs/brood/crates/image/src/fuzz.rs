//! The checks that property tests and fuzz targets share. Checksums and digests are made after the
//! damage, so that it reaches what lies behind them.

use crate::erofs::write_tar;
use crate::flatten::Flattener;
use crate::tree::{Content, Folder, MAX_DEPTH, MAX_NAME_BYTES, MAX_PATH_BYTES, Node};
use crate::{Image, check_disk};
use brood_api::reference::Reference;
use brood_tape::{JSON_WORDS, Tape};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::env::temp_dir;
use std::fs::File;
use std::io::{self, Cursor, Write};
use tar::{Builder, EntryType, Header};

const PATH_WORDS: &[&str] = &["a", "b", "a/", "b/", "a/", "b/", "/", "../", "./", ".wh.", ".wh..wh..opq"];
const PAX_KEYS: &[&str] = &[
    "uid",
    "gid",
    "mtime",
    "size",
    "GNU.sparse.size",
    "SCHILY.xattr.user.a",
    "SCHILY.xattr.security.capability",
    "SCHILY.xattr.trusted.overlay.opaque",
];
const PAX_WORDS: &[&str] = &["0", "1", "1000", ".5", "-", "4294967296", "9223372036854775807", "\n", "="];

fn digest(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn file(bytes: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// Writes tar files, with damage at one chance in `odds` at each place where there can be some.
struct Packer<'a, 'b> {
    tape: &'a mut Tape<'b>,
    odds: usize,
    damaged: bool,
    tar: Builder<Vec<u8>>,
}

impl<'a, 'b> Packer<'a, 'b> {
    fn new(tape: &'a mut Tape<'b>, odds: usize) -> Self {
        Self { tape, odds, damaged: false, tar: Builder::new(Vec::new()) }
    }

    fn strikes(&mut self) -> bool {
        let strikes = self.tape.one_in(self.odds);
        self.damaged |= strikes;
        strikes
    }

    fn spoil(&mut self, bytes: Vec<u8>, words: &[&str]) -> Vec<u8> {
        if self.strikes() { self.tape.damage(bytes, words) } else { bytes }
    }

    fn block(&mut self, kind: EntryType, names: [&[u8]; 2], data: &[u8]) {
        let mut header = if self.tape.one_in(2) { Header::new_gnu() } else { Header::new_ustar() };
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(data.len() as u64);
        header.set_device_major(1).and(header.set_device_minor(3)).unwrap();
        let mut overwrite = |at: usize, bytes: &[u8]| {
            header.as_mut_bytes()[at..].iter_mut().zip(bytes).take(100).for_each(|(old, new)| *old = *new);
        };
        overwrite(0, names[0]);
        overwrite(157, names[1]);
        if self.strikes() {
            // Where the fields after the name start.
            let at = self.tape.pick(&[100, 108, 116, 124, 136, 156, 157, 257, 329, 337, 345, 482]);
            let value = if self.tape.one_in(2) { self.tape.bytes(12) } else { self.tape.words(PAX_WORDS, 2) };
            overwrite(at, &value);
        }
        header.set_cksum();
        self.tar.append(&header, data).unwrap();
    }

    /// Its names go in its header, in GNU's extension or in PAX records.
    fn entry(&mut self, kind: EntryType, path: &[u8], link: &[u8], data: &[u8]) {
        match self.tape.below(3) {
            0 => return self.block(kind, [path, link], data),
            1 => {
                self.block(EntryType::GNULongName, [b"", b""], path);
                self.block(EntryType::GNULongLink, [b"", b""], link);
            }
            _ => {
                let key = self.tape.pick(PAX_KEYS);
                let value = self.tape.words(PAX_WORDS, 2);
                let extra = (key.starts_with("SCHILY") || self.strikes()).then_some((key, &value[..]));
                let mut pax = Builder::new(Vec::new());
                pax.append_pax_extensions([("path", path), ("linkpath", link)].into_iter().chain(extra))
                    .unwrap();
                let (header, records) = pax.get_ref().split_at(512);
                let size = usize::try_from(Header::from_byte_slice(header).size().unwrap()).unwrap();
                let records = self.spoil(records[..size].into(), PAX_WORDS);
                self.block(EntryType::XHeader, [b"", b""], &records);
            }
        }
        self.block(kind, [b"", b""], data);
    }

    /// The tar file, and the same as it is shipped, which may be compressed.
    fn finish(&mut self) -> (Vec<u8>, Vec<u8>) {
        let tar = std::mem::replace(&mut self.tar, Builder::new(Vec::new())).into_inner().unwrap();
        let tar = self.spoil(tar, &[]);
        let blob = match self.tape.below(8) {
            0..6 => tar.clone(),
            6 => zstd::encode_all(&tar[..], 1).unwrap(),
            _ => {
                let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                gzip.write_all(&tar).and_then(|()| gzip.finish()).unwrap()
            }
        };
        (tar, self.spoil(blob, &[]))
    }
}

/// Whatever layers say, `mkfs.erofs` gets a sound tree, in a stream that means that same tree.
pub fn layers(tape: &mut Tape) -> bool {
    use EntryType::{Char, Directory, Fifo, Link, Regular, Symlink};
    let mut flattener = Flattener::new(&temp_dir()).unwrap();
    let mut accepted = true;
    let mut packer = Packer::new(tape, 24);
    let mut unpacked = 0;
    for _ in 0..=packer.tape.below(3) {
        for _ in 0..packer.tape.below(6) {
            let tape = &mut *packer.tape;
            let kind =
                tape.pick(&[Regular, Regular, Directory, Directory, Symlink, Symlink, Link, Char, Fifo]);
            let [path, link] = [(); 2].map(|()| {
                let times = if tape.one_in(16) { tape.pick(&[127, 255, 256, 2047]) } else { 1 };
                [tape.words(PATH_WORDS, 3).repeat(times), tape.pick(&[b"a", b"b"]).into()].concat()
            });
            let data = if kind == Regular { tape.bytes(4) } else { Vec::new() };
            packer.entry(kind, &path, &link, &data);
        }
        let (tar, blob) = packer.finish();
        unpacked += tar.len() as u64;
        // A refused layer must leave a sound tree too.
        accepted &= flattener.apply(Cursor::new(blob), &digest(&tar)).is_ok();
    }
    let (tree, contents) = flattener.finish().unwrap();
    let stored = contents.metadata().unwrap().len();
    assert!(!accepted || stored <= unpacked);
    if check_folder(&tree.root, 0, 0, stored) && accepted {
        let mut once = Vec::new();
        let mut twice = Vec::new();
        write_tar(&tree, &contents, &mut once).unwrap();
        let mut flattener = Flattener::new(&temp_dir()).unwrap();
        flattener.apply(Cursor::new(once.clone()), &digest(&once)).unwrap();
        let (tree, contents) = flattener.finish().unwrap();
        write_tar(&tree, &contents, &mut twice).unwrap();
        assert!(once == twice, "flattening a flattened tree changed it");
    }
    accepted
}

/// Says whether it could be a layer again. That rules out a path with no room for `./`, and a folder
/// with a whiteout's name, which a path through a link can make.
fn check_folder(folder: &Folder, depth: usize, prefix: usize, stored: u64) -> bool {
    let mut plain = true;
    for (name, (_, node)) in &folder.children {
        assert!(![&b""[..], b".", b".."].contains(&&name[..]) && !name.contains(&b'/') && !name.contains(&0));
        let length = prefix + name.len();
        assert!(name.len() <= MAX_NAME_BYTES && length <= MAX_PATH_BYTES && depth < MAX_DEPTH);
        plain &= !name.starts_with(b".wh.") && length + 2 <= MAX_PATH_BYTES;
        let attributes = match node {
            Node::Folder(child) => {
                plain &= check_folder(child, depth + 1, length + 1, stored);
                &child.attributes
            }
            Node::Leaf(inode) => {
                assert!(!matches!(inode.1, Content::File { offset, size } if offset + size > stored));
                &inode.0
            }
        };
        assert!(attributes.mode <= 0o7777);
        assert!(!attributes.xattrs.keys().any(|name| name.starts_with("trusted.overlay.")));
    }
    plain
}

/// Archives of both kinds, with their indexes, manifests and configurations.
pub fn archive(tape: &mut Tape) -> bool {
    fn document(packer: &mut Packer, value: &Value) -> Vec<u8> {
        packer.spoil(value.to_string().into(), JSON_WORDS)
    }
    fn blob(packer: &mut Packer, bytes: &[u8]) -> Value {
        packer.entry(EntryType::Regular, format!("blobs/sha256/{}", digest(bytes)).as_bytes(), b"", bytes);
        json!({
            "digest": format!("sha256:{}", digest(bytes)),
            "size": bytes.len(),
            "platform": {"os": "linux", "architecture": "amd64"},
            "annotations": {"org.opencontainers.image.ref.name": "latest"},
        })
    }

    let is_docker = tape.one_in(2);
    let tag = tape.pick(&[None, Some("latest")]);
    let packer = &mut Packer::new(tape, 12);
    let layer = [0; 1024];
    let config = json!({
        "os": "linux",
        "architecture": "amd64",
        "config": {"User": "ann", "Env": ["A=1"], "Entrypoint": null, "Cmd": ["sh"], "WorkingDir": "/"},
        "rootfs": {"diff_ids": [format!("sha256:{}", digest(&layer))]},
    });
    let config = document(packer, &config);
    let (name, top) = if is_docker {
        packer.entry(EntryType::Regular, b"config.json", b"", &config);
        packer.entry(EntryType::Regular, b"1/layer.tar", b"", &layer);
        packer.entry(EntryType::Symlink, b"2/layer.tar", b"../1/layer.tar", b"");
        (
            "manifest.json",
            json!([{"Config": "config.json", "RepoTags": ["a:latest"], "Layers": ["2/layer.tar"]}]),
        )
    } else {
        let mut node = json!({"config": blob(packer, &config), "layers": [blob(packer, &layer)]});
        for _ in 0..=packer.tape.below(3) {
            let bytes = document(packer, &node);
            node = json!({"manifests": [blob(packer, &bytes)]});
        }
        ("index.json", node)
    };
    let top = document(packer, &top);
    packer.entry(EntryType::Regular, name.as_bytes(), b"", &top);
    let (_, shipped) = packer.finish();

    let image = match Image::open_archive(file(&shipped), tag, &temp_dir(), &|_| Ok(())) {
        Ok(image) => image,
        Err(error) => {
            assert!(packer.damaged, "{error:#}");
            return false;
        }
    };
    // Nothing in Docker's archive vouches for the configuration.
    assert!(image.id() == digest(&config) || is_docker && packer.damaged);
    let is_digest = |text: &str| hex::decode(text).is_ok_and(|bytes| bytes.len() == 32);
    for layer in &image.manifest.layers {
        assert!(is_digest(&layer.diff_id));
        // In a folder, this name would be opened on the host.
        assert!(is_docker || layer.name.strip_prefix("blobs/sha256/").is_some_and(is_digest));
        let size =
            image.bundle.open(&layer.name, layer.size).map(|mut it| io::copy(&mut it, &mut io::sink()));
        match size {
            Ok(size) => assert!(layer.size.is_none_or(|promised| promised == size.unwrap())),
            Err(error) => assert!(packer.damaged, "{error:#}"),
        }
    }
    true
}

/// A disk passes exactly if it has the magic number and all the blocks that it claims.
pub fn superblock(tape: &mut Tape) -> bool {
    let mut head = tape.array::<40>();
    let blocks = tape.number();
    let magic = [0xe2, 0xe1, 0xf5, 0xe0];
    let claimed = u64::from(blocks) * 4096;
    if !tape.one_in(4) {
        head[..4].copy_from_slice(&magic);
    }
    head[36..].copy_from_slice(&blocks.to_le_bytes());
    let lengths = [claimed, claimed.saturating_sub(1), claimed + 1, 1063, 1064, tape.number().into()];
    // The file is sparse, but not every file system takes 16 TiB.
    let disk = file(&[&[0; 1024][..], &head].concat());
    let length = tape.pick(&lengths).min(1 << 36);
    disk.set_len(length).unwrap();
    let passes = check_disk(&disk).is_ok();
    assert_eq!(passes, head.starts_with(&magic) && length >= claimed.max(1064));
    passes
}

/// A reference prints as it was written, but for an empty tag.
pub fn reference(tape: &mut Tape) -> bool {
    let transport = tape.pick(&["oci:", "oci-archive:", "docker-archive:", "docker:", ""]);
    let rest = tape.words(&[":", "/", "a", "oci", "..", "@sha256:", "é", " "], 6);
    let text = format!("{transport}{}", String::from_utf8_lossy(&rest));
    let Ok(reference) = text.parse::<Reference>() else { return false };
    let printed = reference.to_string();
    assert!(text == printed || reference.tag.is_none() && text == format!("{printed}:"));
    assert!(!reference.path.as_os_str().is_empty());
    assert_eq!(printed.parse(), Ok(reference));
    true
}

#[cfg(test)]
mod tests {
    use brood_tape::property;

    #[test]
    fn any_layers_leave_a_sound_tree() {
        property(500, super::layers);
    }

    #[test]
    fn an_archive_is_refused_or_names_only_its_own_blobs() {
        property(500, super::archive);
    }

    #[test]
    fn only_a_whole_disk_passes() {
        property(500, super::superblock);
    }

    #[test]
    fn a_reference_prints_as_it_was_written() {
        property(1000, super::reference);
    }
}
