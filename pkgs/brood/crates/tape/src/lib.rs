//! Lets one check serve as a property test and as a fuzz target.
//!
//! A [`Check`] takes all its choices from a [`Tape`] of bytes, which proptest or libFuzzer supplies. It
//! builds an input that is nearly right, with checksums and digests to match, so it needs no corpus
//! to get deep into a parser.

/// Panics if an invariant is broken, and otherwise says whether the input was accepted.
pub type Check = fn(&mut Tape) -> bool;

/// Past its end it reads as zeros, which choose the first option and do no damage.
pub struct Tape<'a>(&'a [u8]);

impl Tape<'_> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn array<const N: usize>(&mut self) -> [u8; N] {
        std::array::from_fn(|_| self.byte())
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (if limit <= 256 { self.byte().into() } else { u32::from_le_bytes(self.array()) as usize }) % limit
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == odds - 1
    }

    pub fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// Mostly small or next to a power of two, where the mistakes are.
    pub fn number(&mut self) -> u32 {
        match self.below(4) {
            0 | 1 => u32::from(self.byte() % 20),
            2 => 1u32.unbounded_shl(u32::from(self.byte() % 33)).wrapping_sub(self.pick(&[0, 1])),
            _ => u32::from_le_bytes(self.array()),
        }
    }

    pub fn bytes(&mut self, most: usize) -> Vec<u8> {
        (0..self.below(most + 1)).map(|_| self.byte()).collect()
    }

    /// Up to `most` pieces, each one of `words` or, now and then, a few bytes of any kind.
    pub fn words(&mut self, words: &[&str], most: usize) -> Vec<u8> {
        let count = self.below(most + 1);
        (0..count)
            .flat_map(|_| if self.one_in(16) { self.bytes(8) } else { self.pick(words).into() })
            .collect()
    }

    /// `sample` with up to three edits, some of which put `words` in place of its own.
    pub fn damage(&mut self, sample: impl Into<Vec<u8>>, words: &[&str]) -> Vec<u8> {
        let mut bytes = sample.into();
        for _ in 0..self.below(4) {
            let at = self.below(bytes.len() + 1);
            let is_break = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"._".contains(byte);
            let (range, new) = match self.below(16) {
                0..4 => (at..at + 1, vec![self.byte()]),
                4 => (at..at + 1, [&[0xff; 9][..self.below(10)], &[self.byte() & 0x7f]].concat()),
                5 => (at..at, self.bytes(32)),
                6 => (at..at + self.below(32), Vec::new()),
                7 => (at..at, bytes.iter().skip(self.below(at + 1)).take(self.below(128)).copied().collect()),
                8 => (at..usize::MAX, Vec::new()),
                _ if words.is_empty() => (at..at + 1, vec![self.byte() % 4]),
                _ => {
                    let start = bytes[..at].iter().rposition(is_break).map_or(0, |before| before + 1);
                    let end = bytes[at..].iter().position(is_break).map_or(usize::MAX, |after| at + after);
                    (start..end, self.words(words, 2))
                }
            };
            bytes.splice(range.start..range.end.min(bytes.len()), new);
        }
        bytes
    }
}

/// For [`Tape::damage`].
pub const JSON_WORDS: &[&str] = &[
    "null",
    "true",
    "0",
    "-1",
    "0.1",
    "256",
    "4294967296",
    "18446744073709551615",
    "1e308",
    "\"\"",
    "[]",
    "{}",
    "\\u0000",
    "\\ud800",
    "\\n",
    "../",
    "é",
    "\u{feff}",
];

/// The body of a fuzz target. The first byte picks the check.
pub fn fuzz(data: &[u8], checks: &[Check]) {
    let mut tape = Tape(data);
    tape.pick(checks)(&mut tape);
}

/// The body of a property test. It also fails if nearly all inputs are accepted or nearly all are
/// refused, as when a change of format leaves the check's sample behind.
#[cfg(feature = "proptest")]
pub fn property(cases: u32, check: Check) {
    use proptest::test_runner::{Config, RngSeed, TestRunner};
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let accepted = std::cell::Cell::new(0);
    let outcome = TestRunner::new(config).run(&proptest::collection::vec(0..=255u8, 0..400), |data| {
        accepted.update(|count| count + u32::from(check(&mut Tape(&data))));
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    let accepted = accepted.get();
    let rare = cases / 50;
    assert!((rare..=cases - rare).contains(&accepted), "{accepted} of {cases} inputs were accepted");
}
