//! Reads a Dockerfile into the stages and steps of a build. It does no I/O.
//!
//! `read` finds the instructions and `instruction` parses each. With a build's arguments, `graph` orders
//! the stages and `stage` follows each one.

mod copy;
mod dockerfile;
mod expand;
mod graph;
mod ignore;
mod instruction;
mod limits;
mod notes;
mod pattern;
mod plan;
mod read;
mod stage;
mod words;

pub use dockerfile::Dockerfile;
pub use ignore::Ignore;
pub use plan::*;

/// Expands variables in the texts of one build, within the limits of a Dockerfile.
#[derive(Default)]
pub struct Substituter(limits::Budget);

impl Substituter {
    /// `$NAME` and the forms of `${NAME}`. Quotes and backslashes stay as they are.
    pub fn expand(&mut self, text: &str, variables: &brood_api::Env) -> Result<String, String> {
        expand::document(&text.replace('\\', r"\\"), variables, &mut self.0)
    }
}

/// A failure that does not yet have its line.
type Outcome<T = ()> = Result<T, String>;

trait At<T> {
    fn at(self, line: usize) -> Result<T, Error>;
}

impl<T> At<T> for Outcome<T> {
    fn at(self, line: usize) -> Result<T, Error> {
        self.map_err(|message| Error { line: Some(line), message })
    }
}

impl Error {
    fn whole(message: String) -> Self {
        Self { line: None, message }
    }
}

/// The lines of a file, however it was saved.
fn lines(text: &str) -> impl Iterator<Item = &str> {
    let end = if text.contains('\n') { '\n' } else { '\r' };
    text.trim_start_matches('\u{feff}').split_terminator(end).map(|line| line.trim_end_matches('\r'))
}

/// A user's text, fit for a message.
fn show(text: &str) -> String {
    clip(text, 120)
}

/// Up to so many bytes, with nothing that a terminal would obey.
pub fn clip(text: &str, bytes: usize) -> String {
    let (end, mark) =
        if text.len() > bytes { (text.floor_char_boundary(bytes - 3), "...") } else { (text.len(), "") };
    text[..end].replace(char::is_control, "?") + mark
}
