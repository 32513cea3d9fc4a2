//! Noticing that a tar stops between two entries, with no end marker.
//!
//! The agent refuses such a tar too. But a paused sandbox or a saved template can hold an earlier release's agent, which
//! notices only a cut within an entry.

const BLOCK: usize = 512;
const SIZE_FIELD: std::ops::Range<usize> = 124..136;

#[derive(Default)]
pub struct TarEnd {
    header: Vec<u8>,
    /// How many bytes of the current entry are yet to come, with its padding.
    content_left: usize,
    /// This is set after the end marker, or after a header that only the agent can judge.
    is_done: bool,
}

impl TarEnd {
    pub fn follow(&mut self, mut bytes: &[u8]) {
        while !self.is_done && !bytes.is_empty() {
            let content = self.content_left.min(bytes.len());
            self.content_left -= content;
            bytes = &bytes[content..];
            let (header, rest) = bytes.split_at(bytes.len().min(BLOCK - self.header.len()));
            self.header.extend(header);
            bytes = rest;
            if self.header.len() == BLOCK {
                match padded_size(&self.header) {
                    Some(size) => self.content_left = size,
                    None => self.is_done = true,
                }
                self.header.clear();
            }
        }
    }

    pub fn is_missing(&self) -> bool {
        !self.is_done && self.content_left == 0 && self.header.is_empty()
    }
}

/// Reads the size of a header's entry, with its padding. The end marker has none.
fn padded_size(header: &[u8]) -> Option<usize> {
    let digits = str::from_utf8(&header[SIZE_FIELD]).ok()?.trim_matches(['\0', ' ']);
    usize::from_str_radix(digits, 8).ok()?.checked_next_multiple_of(BLOCK)
}

#[test]
fn a_tar_lacks_its_end_at_each_boundary_before_the_marker() {
    let entry = |size: usize| {
        let mut entry = vec![0; BLOCK + size.next_multiple_of(BLOCK)];
        entry[SIZE_FIELD].copy_from_slice(format!("{size:011o}\0").as_bytes());
        entry
    };
    let tar = [entry(700), entry(0), entry(512), vec![0; 2 * BLOCK]].concat();
    for chunk in [1, 100, BLOCK, tar.len()] {
        let is_missing = |cut: &usize| {
            let mut end = TarEnd::default();
            tar[..*cut].chunks(chunk).for_each(|bytes| end.follow(bytes));
            end.is_missing()
        };
        assert_eq!(Vec::from_iter((0..=tar.len()).step_by(64).filter(is_missing)), [0, 1536, 2048, 3072]);
    }
}
