//! A snapshot's state file.
//!
//! ```text
//! brood-snapshot 1\n        the format's version
//! {"vmm": …}\n              the header, one line of JSON
//! payload                   postcard: a map from section name to (version, bytes)
//! CRC-32 of all the above   4 bytes, little-endian
//! ```
//!
//! After a rollback, a build resumes what a later one paused. So a reader skips what was added, unless it is told
//! that the guest cannot do without it.
//!
//! | a later build | writes | this build |
//! |---|---|---|
//! | adds a section, a header field, or bytes after the payload | the format `1`, or `1.N` | skips them |
//! | appends fields to a section | their revision in the upper half of its version | skips them |
//! | saves something that must not be skipped | a section whose name starts with `!` | refuses the file |
//! | changes what was there | another number before the dot, or in the lower half | refuses the file |
//!
//! The first release refuses `1.N` and revisions, and skips `!`. So a file with such a section also says `1.N`.

#[cfg(test)]
mod released;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

const MAGIC: &str = "brood-snapshot ";
const FORMAT: &str = "1";
/// Starts the name of a section that no reader may skip. This build knows none.
const ESSENTIAL: char = '!';
/// The half of a section's version that tells how its fields begin. The other half counts additions at their end.
const LAYOUT: u32 = 0xffff;
/// 32 vCPUs take about 300 KiB. The rest is for what a guest at work has in flight.
const MAX_BYTES: u64 = 128 << 20;

/// How like its own a host must be to load a snapshot.
#[derive(Clone, Copy, PartialEq)]
pub enum Likeness {
    /// For one that can be made again.
    Same,
    /// Any VMM that reads its sections and any host kernel, on a CPU with all of its features.
    Compatible,
}

/// Where a snapshot was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub vmm: String,
    pub host_kernel: String,
    pub cpu_vendor: String,
    /// CPUID registers, by leaf, subleaf and name.
    pub cpu_features: BTreeMap<String, u32>,
    /// The model, and what else CPUID says that is the same on every core.
    pub cpu_model: String,
    pub vcpus: u8,
    pub memory_mib: u32,
}

/// The saved state of one device or vCPU.
pub trait Section: Serialize + DeserializeOwned {
    /// Appending fields adds `1 << 16`. Any other change adds 1, and needs a reader for the old layout.
    const VERSION: u32;
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sections(BTreeMap<String, (u32, ByteBuf)>);

impl Sections {
    pub fn put<S: Section>(&mut self, name: &str, state: &S) -> Result<()> {
        self.0.insert(name.to_owned(), (S::VERSION, postcard::to_stdvec(state)?.into()));
        Ok(())
    }

    pub fn get<S: Section>(&self, name: &str) -> Result<S> {
        let (version, bytes) = self.0.get(name).with_context(|| format!("it has no section {name}"))?;
        let theirs = version & LAYOUT;
        let ours = S::VERSION & LAYOUT;
        ensure!(theirs == ours, "its section {name} has version {theirs}, not {ours}");
        let (state, _later_fields) =
            postcard::take_from_bytes(bytes).with_context(|| format!("its section {name} is malformed"))?;
        Ok(state)
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub fn bodies(&mut self) -> impl Iterator<Item = &mut Vec<u8>> {
        self.0.values_mut().map(|(_, bytes)| &mut **bytes)
    }

    pub fn write(&self, header: &Header, file: &File) -> Result<()> {
        let lines = format!("{MAGIC}{FORMAT}\n{}\n", serde_json::to_string(header)?);
        let mut bytes = postcard::to_extend(self, lines.into_bytes())?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over the limit of {MAX_BYTES} bytes");
        Ok(file.write_all_at(&bytes, 0)?)
    }

    /// Reads a state file that was made on a host like `ours`.
    pub fn read(file: &File, ours: &Header, likeness: Likeness) -> Result<Self> {
        let length = file.metadata()?.len();
        ensure!(length <= MAX_BYTES, "its state file is over the limit of {MAX_BYTES} bytes");
        let mut bytes = vec![0; usize::try_from(length)?];
        file.read_exact_at(&mut bytes, 0)?;

        const DAMAGED: &str = "its state file is truncated or corrupt";
        let (body, checksum) = bytes.split_last_chunk().context(DAMAGED)?;
        let mut parts = body.splitn(3, |&byte| byte == b'\n');
        let (Some(first), Some(header), Some(payload)) = (parts.next(), parts.next(), parts.next()) else {
            bail!(DAMAGED);
        };
        let format = first.strip_prefix(MAGIC.as_bytes()).context(DAMAGED)?;
        let before_dot = format.split(|&byte| byte == b'.').next();
        ensure!(
            before_dot == Some(FORMAT.as_bytes()),
            "it has format {}, not {FORMAT}",
            format.escape_ascii()
        );
        ensure!(crc32fast::hash(body) == u32::from_le_bytes(*checksum), DAMAGED);
        serde_json::from_slice::<Header>(header).context(DAMAGED)?.check(ours, likeness)?;
        let (sections, _later_parts) = postcard::take_from_bytes::<Self>(payload).context(DAMAGED)?;
        if let Some(name) = sections.0.keys().find(|name| name.starts_with(ESSENTIAL)) {
            bail!("it needs a later release, which knows its section {name:?}");
        }
        Ok(sections)
    }
}

impl Header {
    fn check(&self, ours: &Self, likeness: Likeness) -> Result<()> {
        let parts = [
            ("CPU vendor", &self.cpu_vendor, &ours.cpu_vendor),
            ("VMM", &self.vmm, &ours.vmm),
            ("host kernel", &self.host_kernel, &ours.host_kernel),
            ("CPU", &self.cpu_model, &ours.cpu_model),
        ];
        for (what, theirs, ours) in if likeness == Likeness::Same { &parts[..] } else { &parts[..1] } {
            ensure!(theirs == ours, "it was made with another {what}: {theirs}, not {ours}");
        }
        for (register, bits) in &self.cpu_features {
            let missing = bits & !ours.cpu_features.get(register).unwrap_or(&0);
            ensure!(
                missing == 0,
                "it was made with another CPU: this one lacks {missing:#x} in CPUID {register}"
            );
        }
        let fits = (self.vcpus, self.memory_mib) == (ours.vcpus, ours.memory_mib);
        ensure!(fits, "it has {} vCPUs and {} MiB, unlike this VM", self.vcpus, self.memory_mib);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Section for u64 {
        const VERSION: u32 = 1;
    }

    impl Section for u32 {
        const VERSION: u32 = 2;
    }

    fn written() -> (Header, File) {
        let text = String::from;
        let header = Header {
            vmm: text("1"),
            host_kernel: text("6.12"),
            cpu_vendor: text("AuthenticAMD"),
            cpu_features: [(text("7.0.ebx"), 0b101)].into(),
            cpu_model: text("f"),
            vcpus: 1,
            memory_mib: 64,
        };
        let mut sections = Sections::default();
        let file = tempfile::tempfile().unwrap();
        sections.put("answer", &42u64).unwrap();
        sections.write(&header, &file).unwrap();
        (header, file)
    }

    #[test]
    fn sections_come_back_at_their_own_version_only() {
        let (header, file) = written();
        let sections = Sections::read(&file, &header, Likeness::Same).unwrap();
        assert_eq!(sections.get::<u64>("answer").unwrap(), 42);
        assert!(sections.get::<u32>("answer").unwrap_err().to_string().contains("version 1, not 2"));
        assert!(sections.get::<u64>("other").is_err());
    }

    /// The answer, with a field that a later build has appended.
    impl Section for (u64, String) {
        const VERSION: u32 = 1 + (1 << 16);
    }

    /// Reads the file of a later build, which has added to each part of it.
    fn read_later(format: &str, added_section: &str) -> Result<Sections> {
        let (header, _) = written();
        let mut sections = Sections::default();
        sections.put("answer", &(42u64, String::from("appended"))).unwrap();
        sections.put(added_section, &7u32).unwrap();
        let mut json = serde_json::to_value(&header).unwrap();
        json["added"] = true.into();
        let mut bytes =
            postcard::to_extend(&sections, format!("{MAGIC}{format}\n{json}\n").into_bytes()).unwrap();
        bytes.extend(b"another part");
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        Sections::read(&crate::memfd::file(&bytes), &header, Likeness::Compatible)
    }

    #[test]
    fn what_a_later_build_added_is_skipped() {
        for format in ["1", "1.1", "1.12"] {
            assert_eq!(read_later(format, "added").unwrap().get::<u64>("answer").unwrap(), 42);
        }
    }

    #[test]
    fn an_essential_section_or_another_format_is_refused_by_name() {
        let refusal = |format, section| read_later(format, section).unwrap_err().to_string();
        assert_eq!(refusal("1.1", "!gpu"), "it needs a later release, which knows its section \"!gpu\"");
        assert_eq!(refusal("2.1", "added"), "it has format 2.1, not 1");
        assert_eq!(refusal("11", "added"), "it has format 11, not 1");
    }

    #[test]
    fn another_host_is_named() {
        let (header, file) = written();
        let error = Sections::read(&file, &Header { host_kernel: "6.18".into(), ..header }, Likeness::Same)
            .unwrap_err();
        assert_eq!(error.to_string(), "it was made with another host kernel: 6.12, not 6.18");
    }

    #[test]
    fn a_compatible_host_needs_only_the_cpu_features() {
        let (header, file) = written();
        let read = |bits: u32| {
            let cpu_features = [("7.0.ebx".into(), bits)].into();
            let other =
                Header { vmm: "2".into(), host_kernel: "7".into(), cpu_model: "g".into(), ..header.clone() };
            Sections::read(&file, &Header { cpu_features, ..other }, Likeness::Compatible)
        };
        assert!(read(0b111).is_ok());
        assert!(read(0b011).unwrap_err().to_string().ends_with("lacks 0x4 in CPUID 7.0.ebx"));
    }

    #[test]
    fn every_truncation_and_changed_byte_is_refused() {
        for at in 0..written().1.metadata().unwrap().len() {
            let (header, file) = written();
            file.write_all_at(&[0xa5], at).unwrap();
            assert!(Sections::read(&file, &header, Likeness::Same).is_err());
            file.set_len(at).unwrap();
            assert!(
                Sections::read(&file, &header, Likeness::Same).unwrap_err().to_string().contains("truncated")
            );
        }
    }
}
