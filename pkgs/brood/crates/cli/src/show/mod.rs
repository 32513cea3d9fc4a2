//! All that the CLI prints.

mod disk;
mod filter;
mod host;
mod log;
mod objects;
mod progress;
pub mod table;

pub use {disk::*, filter::*, host::host, objects::*, progress::BuildProgress};

use crate::terminal;
use anyhow::Result;
use brood_api::Sandbox;
use serde::Serialize;
use std::fmt;
use std::io::{self, ErrorKind, IsTerminal, Write};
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
    use rustix::event::{PollFd, PollFlags, poll};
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

/// Parts of a message can come from a guest or an image, and must not steer the terminal.
fn inert(text: &str) -> String {
    text.replace(steers, " ")
}

fn steers(c: char) -> bool {
    let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    c.is_control() || reorders
}

/// Cuts each digest or id in a name to 12 digits.
fn short(name: &str) -> String {
    let shorten = |part: &str| {
        let digits = part.bytes().take_while(u8::is_ascii_hexdigit).count();
        if digits >= 32 { format!("{}{}", &part[..12], &part[digits..]) } else { part.into() }
    };
    let name = name.strip_prefix("sha256:").unwrap_or(name);
    name.split_inclusive(|c: char| !c.is_ascii_hexdigit()).map(shorten).collect()
}

pub fn notice(message: &str) {
    let end = if terminal::is_raw() && io::stderr().is_terminal() { "\r\n" } else { "\n" };
    let _ = write!(io::stderr(), "brood: {}{end}", inert(message));
}

pub fn warning(sandbox: &Sandbox) {
    if let Some(warning) = &sandbox.warning {
        notice(&format!("booted cold, because {warning}"));
    }
}

pub fn either<T: Serialize>(json: bool, value: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
    match json {
        true => print_json((serde_json::to_string_pretty(value)? + "\n").as_bytes()),
        false => pass_on(io::stdout(), for_people(value).as_bytes()),
    }
}

pub fn line(text: &str) -> String {
    inert(text) + "\n"
}

pub fn print_line(text: &str) -> Result<()> {
    pass_on(io::stdout(), line(text).as_bytes())
}
