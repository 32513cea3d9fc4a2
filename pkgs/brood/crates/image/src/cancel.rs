//! Stops long work on an image once nobody waits for it.

use std::io::{self, Read};
use std::sync::Weak;

/// A reader that fails once nobody holds what `wanted` points to.
pub struct WhileWanted<R> {
    reader: R,
    wanted: Weak<()>,
}

impl<R> WhileWanted<R> {
    pub fn new(reader: R, wanted: &Weak<()>) -> Self {
        Self { reader, wanted: wanted.clone() }
    }
}

impl<R: Read> Read for WhileWanted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.wanted.strong_count() == 0 {
            return Err(io::Error::other("the build was cancelled"));
        }
        self.reader.read(buffer)
    }
}
