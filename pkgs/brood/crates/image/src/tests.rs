//! Layer semantics, from tar bytes to the flattened listing. Scenarios cover the rest, up to what a
//! guest sees.

use crate::flatten::Flattener;
use crate::layer::for_each_entry;
use anyhow::Result;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use sha2::{Digest, Sha256};
use std::io::{Cursor, Read, Write};
use tar::{EntryType, Header};

/// From entries written as `folder/`, `file=text`, `symlink->target` and `hardlink=>target`.
pub fn layer(entries: &str) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for entry in entries.split_whitespace() {
        let (kind, (path, rest)) =
            [(EntryType::Link, "=>"), (EntryType::Symlink, "->"), (EntryType::Regular, "=")]
                .into_iter()
                .find_map(|(kind, mark)| Some((kind, entry.split_once(mark)?)))
                .unwrap_or((EntryType::Directory, (entry, "")));
        let (text, link) = if kind.is_file() { (rest, "") } else { ("", rest) };
        tar.append_pax_extensions([("path", path.as_bytes()), ("linkpath", link.as_bytes())]).unwrap();
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(text.len() as u64);
        header.set_cksum();
        tar.append(&header, text.as_bytes()).unwrap();
    }
    tar.into_inner().unwrap()
}

fn apply(flattener: &mut Flattener, tar: &[u8]) -> Result<()> {
    flattener.apply(Cursor::new(tar.to_vec()), &hex::encode(Sha256::digest(tar)))
}

fn flattener() -> Flattener {
    Flattener::new(&std::env::temp_dir()).unwrap()
}

/// In the notation of `layer`.
fn listing(flattener: Flattener) -> String {
    let (tree, contents) = flattener.finish().unwrap();
    let mut bytes = Vec::new();
    let mut entries = Vec::new();
    crate::erofs::write_tar(&tree, &contents, &mut bytes).unwrap();
    for_each_entry(tar::Archive::new(&bytes[..]).entries().unwrap(), |entry, about| {
        let mut text = Vec::new();
        entry.read_to_end(&mut text)?;
        let (mark, rest): (&[u8], &[u8]) = match entry.header().entry_type() {
            EntryType::Directory => (b"/", b""),
            EntryType::Symlink => (b"->", &about.link),
            EntryType::Link => (b"=>", &about.link[2..]),
            _ => (b"=", &text),
        };
        entries.push(String::from_utf8_lossy(&[&about.path, mark, rest].concat()[2..]).into_owned());
        Ok(())
    })
    .unwrap();
    entries[1..].join(" ")
}

fn flatten(layers: &[&str]) -> Result<String> {
    let mut flattener = flattener();
    layers.iter().try_for_each(|entries| apply(&mut flattener, &layer(entries)))?;
    Ok(listing(flattener))
}

#[test]
fn layers_combine_by_the_oci_rules() {
    for (layers, expected) in [
        (&["a/x=1 a/y=2 b=3", "a/.wh.x= .wh.b= gone/.wh.x="][..], "a/ a/y=2"),
        (&["a/x=1 a/d/y=2", "a/d/z=3 a/.wh..wh..opq= a/w=4"], "a/ a/d/ a/d/z=3 a/w=4"),
        (&["a=1", "a=2 .wh.a="], "a=2"),
        (&["a/x=1", ".wh.a= a/ a/y=2"], "a/ a/y=2"),
        (&["a/x=1 b=2", "a=3 b/ b/y=4"], "a=3 b/ b/y=4"),
        (&["a=1", "b=>a c=>./a", "a=2"], "a=2 b=1 c=>b"),
        (&["usr/lib/ lib->usr/lib", "lib/x=1"], "lib->usr/lib usr/ usr/lib/ usr/lib/x=1"),
        (&["usr/x=1 lib->/usr", "lib/ lib/.wh..wh..opq="], "lib/ usr/ usr/x=1"),
        (&["x/../etc/a=1 /b=2 up->../../.. up/c=3"], "b=2 c=3 etc/ etc/a=1 up->../../.."),
        (&["odd->a//b/./"], "odd->a//b/./"),
    ] {
        assert_eq!(flatten(layers).unwrap(), expected, "{layers:?}");
    }
}

#[test]
fn impossible_layers_name_the_entry_and_the_cause() {
    let deep = format!("{}x=1", "d/".repeat(300));
    let long = format!("{}=1", "n".repeat(256));
    for (entries, cause) in [
        ("leak=>../../etc/passwd", "leak: it is a hard link to ../../etc/passwd"),
        ("a/../../x=1", "a/../../x: its path escapes the root"),
        ("leak=>etc/passwd", "which is not a file of the image"),
        ("a->b b->a a/x=1", "a/x: its path goes through a loop"),
        ("a=1 a/x=2", "a in its path is not a folder"),
        (".=1", "the root must be a folder"),
        (&deep, "more than 256 folders deep"),
        (&long, "over 255 bytes"),
    ] {
        let error = format!("{:#}", flatten(&[entries]).unwrap_err());
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_layer_may_stop_at_its_last_byte_of_content() {
    let mut flattener = flattener();
    let tar = layer("a=xyz");
    apply(&mut flattener, &tar[..tar.len() - 1024 - 509]).unwrap();
    assert_eq!(listing(flattener), "a=xyz");
}

#[test]
fn compression_is_told_from_the_bytes_and_the_digest_is_checked() {
    let tar = layer("a=1");
    let digest = hex::encode(Sha256::digest(&tar));
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&tar).unwrap();
    for blob in [tar.clone(), gzip.finish().unwrap(), zstd::encode_all(&tar[..], 1).unwrap()] {
        let mut whole = flattener();
        whole.apply(Cursor::new(blob.clone()), &digest).unwrap();
        assert_eq!(listing(whole), "a=1");
        assert!(flattener().apply(Cursor::new(blob[..blob.len() - 9].to_vec()), &digest).is_err());
    }
}

#[test]
fn a_bomb_is_refused_by_its_header_or_by_what_comes_out() {
    let mut header = Header::new_ustar();
    header.set_mode(0o644);
    header.set_size(1 << 30);
    header.set_cksum();
    let zeros = zstd::encode_all(&vec![0; 16 << 20][..], 1).unwrap();
    for blob in [header.as_bytes().to_vec(), zeros.repeat(64)] {
        let refusal = flattener().expecting(blob.len() as u64).apply(Cursor::new(blob), "").unwrap_err();
        assert!(format!("{refusal:#}").contains("decompression bomb"), "{refusal:#}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn flattening_a_flattened_tree_changes_nothing(
        entries in vec(r"((a|b|\.\.)/){0,3}(a/|b/|a=1|b=2|\.wh\.a=|\.wh\.\.wh\.\.opq=|[ab]->/?(a|b|\.\.)|a=>b)", 1..12),
    ) {
        let mut flattener = flattener();
        for pair in entries.chunks(2) {
            // A refused entry must leave a sound tree too.
            let _ = apply(&mut flattener, &layer(&pair.join(" ")));
        }
        let once = listing(flattener);
        prop_assert_eq!(flatten(&[&once]).unwrap(), once);
    }

    #[test]
    fn a_damaged_layer_is_refused(at in 0..3072usize, flip in 1..=255u8) {
        let mut tar = layer("a/x=1 b->a");
        let digest = hex::encode(Sha256::digest(&tar));
        tar[at] ^= flip;
        prop_assert!(flattener().apply(Cursor::new(tar), &digest).is_err());
    }
}
