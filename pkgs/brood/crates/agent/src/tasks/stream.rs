//! Writing a task's output, and passing bytes on.

use brood_wire::frame;
use std::io::{self, Write};

/// Says that what the task was given is open, and its stream follows.
pub fn begin(out: &mut impl Write) -> io::Result<()> {
    out.write_all(&[0])
}

pub fn send(out: &mut impl Write, record: &impl serde::Serialize) -> io::Result<()> {
    out.write_all(&frame::encode(record))
}

/// `io::copy` would splice, which pins the file's pages in the pipe, where later writes still change them.
pub fn copy(from: &mut impl io::Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = vec![0; brood_wire::command::CHUNK];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            length => to.write_all(&buffer[..length])?,
        }
    }
}
