//! What a Dockerfile may cost. A few lines can double a variable many times, so its size says little.

use crate::outcome::Outcome;

pub const TEXT: usize = 512 << 10;
pub const STEPS: usize = 1024;
pub const STAGES: usize = 128;
pub const IMAGES: usize = 64;
pub const NESTING: usize = 32;
pub const WORD: usize = 128 << 10;
pub const NOTES: usize = 64 << 10;
const EXPANDED: usize = 32 << 20;
const COMPARISONS: usize = 4 << 20;
/// What keeping a string costs beyond its bytes.
const OVERHEAD: usize = 24;

#[derive(Default)]
pub struct Budget {
    bytes: usize,
    comparisons: usize,
}

impl Budget {
    pub fn spend(&mut self, bytes: usize) -> Outcome {
        self.bytes += bytes;
        if self.bytes > EXPANDED {
            return Err(format!(
                "the build's text, with each RUN's copy of the variables, is over {} MiB; keep long values in files",
                EXPANDED >> 20
            ));
        }
        Ok(())
    }

    pub fn keep<'a>(&mut self, texts: impl IntoIterator<Item = &'a String>) -> Outcome {
        texts.into_iter().try_for_each(|text| self.spend(text.len() + OVERHEAD))
    }

    pub fn compare(&mut self, count: usize) -> Outcome {
        self.comparisons += count;
        if self.comparisons > COMPARISONS {
            return Err("the patterns in ${} take too long to match; do this work in a RUN".into());
        }
        Ok(())
    }
}

pub fn fits(length: usize, limit: usize) -> Outcome {
    if length > limit {
        return Err(format!("a word or value is over {} KiB; keep it in a file, and COPY that", limit >> 10));
    }
    Ok(())
}
