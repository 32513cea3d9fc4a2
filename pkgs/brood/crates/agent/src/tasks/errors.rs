//! The failures that several tasks report.

use std::io;
use std::path::Path;

/// Puts the path before an error's message.
pub fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {error}", path.display()))
}

pub fn shrank() -> io::Error {
    io::Error::other("it shrank while it was read")
}
