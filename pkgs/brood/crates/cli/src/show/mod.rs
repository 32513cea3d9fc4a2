//! All that the CLI prints.

mod disk;
mod filter;
mod host;
mod log;
mod objects;
mod output;
mod progress;
mod reminders;
pub mod table;
mod text;

pub use disk::*;
pub use filter::*;
pub use host::host;
pub use objects::*;
pub use output::{ReaderLeft, pass_on};
pub use progress::BuildProgress;
pub use text::line;

use crate::terminal;
use anyhow::Result;
use brood_api::Sandbox;
use serde::Serialize;
use std::io::{self, IsTerminal, Write};
use text::inert;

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

pub fn print_line(text: &str) -> Result<()> {
    pass_on(io::stdout(), line(text).as_bytes())
}
