//! Writing to standard output and standard error.

use anyhow::Result;
use rustix::event::{PollFd, PollFlags, poll};
use std::fmt;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

/// Our standard output or error is a pipe that nobody reads any more.
#[derive(Debug)]
pub struct ReaderLeft;

impl fmt::Display for ReaderLeft {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the reader left")
    }
}

impl std::error::Error for ReaderLeft {}

/// Writes bytes as they are, unbuffered. It waits even if somebody made the descriptor non-blocking.
pub fn pass_on(out: impl AsFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(&out, bytes).map_err(io::Error::from) {
            Ok(length) => bytes = &bytes[length..],
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::Interrupted => {
                    _ = poll(&mut [PollFd::new(&out, PollFlags::OUT)], None)
                }
                ErrorKind::BrokenPipe => return Err(ReaderLeft.into()),
                _ => return Err(anyhow::Error::new(error).context("cannot write the output")),
            },
        }
    }
    Ok(())
}
