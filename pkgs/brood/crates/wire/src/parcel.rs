//! A tree of files on its way into or out of a build's guest.
//!
//! Each [`Item`] is a [`frame`], which a file's bytes follow, and a frame of `None` ends it. Tar would do, were there a
//! reader for the agent that takes binary xattrs.

use crate::frame::{self, MAX_FRAME};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::{self, Error, ErrorKind, Read, Write};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Item {
    /// From the destination. Folders come before what they hold.
    pub path: Vec<u8>,
    /// Whether it was itself a source, and not found inside one.
    pub is_source: bool,
    pub content: Content,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Attributes {
    /// The permission bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: u64,
    pub xattrs: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Folder,
    File {
        size: u64,
    },
    Symlink(Vec<u8>),
    /// To the path of an earlier item.
    HardLink(Vec<u8>),
    Fifo,
    Device {
        is_block: bool,
        major: u32,
        minor: u32,
    },
}

impl Item {
    /// How many bytes follow it.
    pub fn size(&self) -> u64 {
        if let Content::File { size } = self.content { size } else { 0 }
    }
}

pub fn write(out: &mut dyn Write, item: &Item, bytes: &mut dyn Read) -> io::Result<()> {
    out.write_all(&frame::encode(&Some(item)))?;
    match io::copy(&mut bytes.take(item.size()), out)? == item.size() {
        true => Ok(()),
        false => Err(Error::new(ErrorKind::UnexpectedEof, "the file is shorter than its size")),
    }
}

pub fn finish(out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&frame::encode(&None::<Item>)).and_then(|()| out.flush())
}

/// `each` need not read all of a file's bytes.
pub fn read<E: From<Error>>(
    mut input: impl Read,
    mut each: impl FnMut(Item, &mut dyn Read) -> Result<(), E>,
) -> Result<(), E> {
    loop {
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_FRAME {
            return Err(Error::other(frame::FrameError::TooLarge(length)).into());
        }
        let mut body = vec![0; length];
        input.read_exact(&mut body)?;
        let Some(item) = postcard::from_bytes::<Option<Item>>(&body).map_err(Error::other)? else {
            return Ok(());
        };
        let mut bytes = (&mut input).take(item.size());
        each(item, &mut bytes)?;
        io::copy(&mut bytes, &mut io::sink())?;
    }
}

#[test]
fn only_a_whole_parcel_is_read() {
    let item = |size| Item {
        path: b"a".into(),
        is_source: false,
        content: Content::File { size },
        attributes: Attributes::default(),
    };
    let count = |bytes: &[u8]| {
        let mut items = Vec::new();
        let note = |item, _: &mut dyn Read| {
            items.push(item);
            io::Result::Ok(())
        };
        read(bytes, note).ok().map(|()| items)
    };
    let mut bytes = Vec::new();
    assert!(write(&mut Vec::new(), &item(4), &mut &b"abc"[..]).is_err());
    write(&mut bytes, &item(2), &mut &b"abc"[..]).unwrap();
    write(&mut bytes, &item(0), &mut io::empty()).unwrap();
    finish(&mut bytes).unwrap();
    assert_eq!(count(&bytes), Some(vec![item(2), item(0)]));
    assert!((0..bytes.len()).all(|length| count(&bytes[..length]).is_none()));
}
