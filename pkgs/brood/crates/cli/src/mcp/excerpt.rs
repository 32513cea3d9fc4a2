//! The start and the end of an output of any length, in bounded memory.

use std::collections::VecDeque;

pub struct Excerpt {
    limit: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    total: u64,
}

impl Excerpt {
    pub fn new(limit: usize) -> Self {
        Self { limit, head: Vec::new(), tail: VecDeque::new(), total: 0 }
    }

    pub fn of(bytes: &[u8], limit: usize) -> Self {
        let mut excerpt = Self::new(limit);
        excerpt.push(bytes);
        excerpt
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        let (first, rest) = bytes.split_at(bytes.len().min(self.limit / 2 - self.head.len()));
        self.head.extend(first);
        let room = self.limit.div_ceil(2);
        self.tail.extend(&rest[rest.len().saturating_sub(room)..]);
        self.tail.drain(..self.tail.len().saturating_sub(room));
    }

    /// The text, with a note at the gap, and how many bytes the gap has.
    pub fn finish(self) -> (String, u64) {
        let Self { limit, mut head, mut tail, total } = self;
        if total <= limit as u64 {
            head.extend(tail);
            return (String::from_utf8_lossy(&head).into(), 0);
        }
        let head = whole_characters(&head);
        let split = tail.iter().take(3).take_while(|byte| continues(**byte)).count();
        let tail = &tail.make_contiguous()[split..];
        let omitted = total - (head.len() + tail.len()) as u64;
        let [head, tail] = [head, tail].map(String::from_utf8_lossy);
        (format!("{head}\n[... {omitted} bytes left out ...]\n{tail}"), omitted)
    }
}

fn continues(byte: u8) -> bool {
    byte & 0xc0 == 0x80
}

/// Without the last character, if only its start is there.
pub fn whole_characters(bytes: &[u8]) -> &[u8] {
    let last = (bytes.len().saturating_sub(3)..bytes.len()).rfind(|at| !continues(bytes[*at]));
    let is_cut = |at: &usize| str::from_utf8(&bytes[*at..]).is_err_and(|error| error.error_len().is_none());
    &bytes[..last.filter(is_cut).unwrap_or(bytes.len())]
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn every_byte_is_kept_or_counted_and_no_character_is_split(
        text in "[aé€😀]{0,60}", limit in 0..100usize, chunk in 1..80usize,
    ) {
        let mut excerpt = Excerpt::new(limit);
        for bytes in text.as_bytes().chunks(chunk) {
            excerpt.push(bytes);
            assert!(excerpt.head.len() + excerpt.tail.len() <= limit);
        }
        let (shown, omitted) = excerpt.finish();
        if text.len() <= limit {
            assert_eq!((shown, omitted), (text, 0));
        } else {
            let (head, tail) = shown.split_once(&format!("\n[... {omitted} bytes left out ...]\n")).unwrap();
            let kept = head.len() + tail.len();
            assert!(text.starts_with(head) && text.ends_with(tail));
            assert!((limit.saturating_sub(6)..=limit).contains(&kept));
            assert_eq!(kept as u64 + omitted, text.len() as u64);
        }
    }
}
