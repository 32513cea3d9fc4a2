//! Reading a guest's tar, which may be hostile, and writing ours. The tar crate lends only its header: it
//! reads extension headers with no bound, takes a cut between entries for the end, and rewrites link targets.

use anyhow::{Context, Result, bail, ensure};
use std::io::{self, ErrorKind, Read, Write};
use tar::{EntryType, Header};

const BLOCK: usize = 512;
/// The name that a guest gives to the path that was asked for.
const ROOT: &[u8] = b"root";
/// For all of one entry's extension headers.
const MAX_EXTENSIONS: u64 = 64 << 10;
const MAX_PATH: usize = 4095;
const MAX_NAME: usize = 255;
pub const MAX_DEPTH: usize = 256;
pub const SHRANK: &str = "it shrank while it was read";

#[derive(Clone, Debug)]
pub enum EntryKind {
    Folder,
    File { size: u64 },
    Link { target: Vec<u8> },
}

#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    pub mode: u32,
    /// In seconds since 1970.
    pub modified: i64,
}

impl Attributes {
    /// Without setuid, setgid and the sticky bit.
    pub fn from_guest(mode: u32, modified: i64) -> Self {
        Self { mode: mode & 0o777, modified }
    }
}

#[derive(Debug)]
pub struct Entry {
    /// Each is one plain name: not empty, `.` or `..`, and with no slash.
    pub names: Vec<Vec<u8>>,
    pub kind: EntryKind,
    pub attributes: Attributes,
}

/// A guest's bytes, fit for a message.
pub fn quoted(name: &[u8]) -> String {
    let rest = if name.len() > 300 { "…" } else { "" };
    format!("{:?}{rest}", String::from_utf8_lossy(&name[..name.len().min(300)]))
}

fn padding(size: u64) -> usize {
    (size.wrapping_neg() % 512) as usize
}

/// Gives exactly `left` bytes, or fails.
struct Exactly<R> {
    stream: R,
    left: u64,
    shortfall: &'static str,
}

impl<R: Read> Read for Exactly<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 || buffer.is_empty() {
            return Ok(0);
        }
        let length = (&mut self.stream).take(self.left).read(buffer)?;
        self.left -= length as u64;
        if length == 0 { Err(io::Error::new(ErrorKind::UnexpectedEof, self.shortfall)) } else { Ok(length) }
    }
}

fn exactly<R>(stream: R, left: u64) -> Exactly<R> {
    Exactly { stream, left, shortfall: "the archive is cut short" }
}

/// Calls `each` with every entry and its content. The root comes first, and has no names.
pub fn read(mut stream: impl Read, mut each: impl FnMut(Entry, &mut dyn Read) -> Result<()>) -> Result<()> {
    let mut root_is_folder = None;
    while let Some(entry) = next_entry(&mut stream)? {
        let in_place =
            root_is_folder.map_or(entry.names.is_empty(), |folder| folder && !entry.names.is_empty());
        ensure!(in_place, "the archive has {} outside a root folder", quoted(&entry.names.join(&b'/')));
        root_is_folder.get_or_insert(matches!(entry.kind, EntryKind::Folder));
        let size = if let EntryKind::File { size } = entry.kind { size } else { 0 };
        let mut content = exactly(&mut stream, size);
        each(entry, &mut content)?;
        io::copy(&mut content, &mut io::sink())?;
        exactly(&mut stream, BLOCK as u64).read_exact(&mut [0; BLOCK][..padding(size)])?;
    }
    ensure!(root_is_folder.is_some(), "the archive is empty");
    Ok(())
}

/// What extension headers say about the next entry.
#[derive(Default)]
struct Overrides {
    path: Option<Vec<u8>>,
    target: Option<Vec<u8>>,
    size: Option<u64>,
    sparse: bool,
}

impl Overrides {
    /// Each record is `LENGTH KEY=VALUE\n`.
    fn add_pax(&mut self, mut records: &[u8]) -> Option<()> {
        while !records.is_empty() {
            let digits = records.iter().position(|byte| *byte == b' ')?;
            let record;
            (record, records) =
                records.split_at_checked(str::from_utf8(&records[..digits]).ok()?.parse().ok()?)?;
            let pair = record.get(digits + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|byte| *byte == b'=')?;
            match (&pair[..equals], &pair[equals + 1..]) {
                (b"path", value) => self.path = Some(value.into()),
                (b"linkpath", value) => self.target = Some(value.into()),
                (b"size", value) => self.size = Some(str::from_utf8(value).ok()?.parse().ok()?),
                (key, _) => self.sparse |= key.starts_with(b"GNU.sparse."),
            }
        }
        Some(())
    }
}

fn next_entry(stream: &mut impl Read) -> Result<Option<Entry>> {
    let mut overrides = Overrides::default();
    let mut allowance = MAX_EXTENSIONS;
    loop {
        let mut header = Header::new_old();
        exactly(&mut *stream, BLOCK as u64).read_exact(header.as_mut_bytes())?;
        if header.as_bytes() == &[0; BLOCK] {
            return Ok(None);
        }
        let stated = header.cksum().ok();
        header.set_cksum();
        let size = header.entry_size().ok().filter(|_| stated == header.cksum().ok());
        let size = size.context("the archive has a damaged header")?;

        let kind = header.entry_type();
        if !matches!(kind, EntryType::GNULongName | EntryType::GNULongLink | EntryType::XHeader) {
            let path = overrides.path.take().unwrap_or_else(|| header.path_bytes().into());
            let entry = describe(&header, &path, size, overrides);
            return entry.map(Some).with_context(|| format!("the archive's {} is refused", quoted(&path)));
        }
        let left = allowance.checked_sub(size.saturating_add(BLOCK as u64));
        allowance = left.with_context(|| format!("an entry's headers are over {MAX_EXTENSIONS} bytes"))?;
        let mut bytes = Vec::new();
        exactly(&mut *stream, size + padding(size) as u64).read_to_end(&mut bytes)?;
        bytes.truncate(bytes.len() - padding(size));
        let text = || Some(bytes.strip_suffix(b"\0").unwrap_or(&bytes).to_vec());
        match kind {
            EntryType::GNULongName => overrides.path = text(),
            EntryType::GNULongLink => overrides.target = text(),
            _ => overrides.add_pax(&bytes).context("the archive has a damaged pax header")?,
        }
    }
}

fn describe(header: &Header, path: &[u8], size: u64, overrides: Overrides) -> Result<Entry> {
    let mut names = path.strip_suffix(b"/").unwrap_or(path).split(|byte| *byte == b'/');
    let under_root = names.next() == Some(ROOT);
    let names: Vec<_> = names.map(<[u8]>::to_vec).collect();
    let is_plain = |name: &Vec<u8>| !matches!(&name[..], b"" | b"." | b"..") && !name.contains(&0);
    ensure!(under_root && names.iter().all(is_plain), "it does not name a place within the copy");
    ensure!(
        path.len() <= MAX_PATH && names.len() <= MAX_DEPTH && names.iter().all(|name| name.len() <= MAX_NAME),
        "the limits are {MAX_PATH} bytes for a path, {MAX_NAME} for a name, and a depth of {MAX_DEPTH}"
    );
    let kind = match (header.entry_type(), overrides.size.unwrap_or(size)) {
        (EntryType::Regular, size) if !overrides.sparse => EntryKind::File { size },
        (EntryType::Directory, 0) => EntryKind::Folder,
        (EntryType::Symlink, 0) => {
            let target =
                overrides.target.unwrap_or_else(|| header.link_name_bytes().unwrap_or_default().into());
            ensure!(
                (1..=MAX_PATH).contains(&target.len()) && !target.contains(&0),
                "no link can have its target"
            );
            EntryKind::Link { target }
        }
        _ => bail!("it is not a plain file, a folder or a symbolic link"),
    };
    let modified = header.mtime().map_or(0, u64::cast_signed);
    let mode = header.mode().ok().context("its mode is not a number")?;
    Ok(Entry { names, kind, attributes: Attributes::from_guest(mode, modified) })
}

pub struct Writer<W>(pub W);

impl<W: Write> Writer<W> {
    /// `content` is read only for a file.
    pub fn add(
        &mut self,
        path: &[u8],
        kind: &EntryKind,
        attributes: Attributes,
        content: impl Read,
    ) -> io::Result<()> {
        let (entry_type, size, target) = match kind {
            EntryKind::Folder => (EntryType::Directory, 0, &[][..]),
            EntryKind::File { size } => (EntryType::Regular, *size, &[][..]),
            EntryKind::Link { target } => (EntryType::Symlink, 0, &target[..]),
        };
        let mut header = Header::new_gnu();
        header.set_mode(attributes.mode);
        header.set_mtime(attributes.modified.try_into().unwrap_or(0));
        self.name(&mut header.as_old_mut().name, path, EntryType::GNULongName)?;
        self.name(&mut header.as_old_mut().linkname, target, EntryType::GNULongLink)?;
        self.record(header, entry_type, size, content)
    }

    /// What is too long for its field goes first, in a record of its own.
    fn name(&mut self, field: &mut [u8; 100], name: &[u8], extension: EntryType) -> io::Result<()> {
        field.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
        if name.len() <= field.len() {
            return Ok(());
        }
        let mut header = Header::new_gnu();
        header.set_mode(0);
        header.as_old_mut().name[..13].copy_from_slice(b"././@LongLink");
        self.record(header, extension, name.len() as u64 + 1, name.chain(&[0][..]))
    }

    fn record(
        &mut self,
        mut header: Header,
        kind: EntryType,
        size: u64,
        content: impl Read,
    ) -> io::Result<()> {
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_uid(0);
        header.set_gid(0);
        header.set_cksum();
        self.0.write_all(header.as_bytes())?;
        io::copy(&mut Exactly { stream: content, left: size, shortfall: SHRANK }, &mut self.0)?;
        self.0.write_all(&[0; BLOCK][..padding(size)])
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.0.write_all(&[0; 2 * BLOCK])?;
        self.0.flush()
    }
}
