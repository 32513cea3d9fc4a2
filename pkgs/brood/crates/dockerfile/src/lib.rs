//! Reads a Dockerfile into the stages and steps of a build. It does no I/O.
//!
//! `read` finds the instructions and `instruction` parses each. With a build's arguments, `graph` orders
//! the stages and `stage` follows each one.

mod command;
mod copy;
mod dockerfile;
mod expand;
mod graph;
mod ignore;
mod instruction;
mod limits;
mod notes;
mod outcome;
mod pattern;
mod plan;
mod read;
mod scope;
mod sections;
mod stage;
mod text;
mod words;

pub use dockerfile::Dockerfile;
pub use ignore::Ignore;
pub use plan::*;
pub use text::clip;

/// Expands variables in the texts of one build, within the limits of a Dockerfile.
#[derive(Default)]
pub struct Substituter(limits::Budget);

impl Substituter {
    /// `$NAME` and the forms of `${NAME}`. Quotes and backslashes stay as they are.
    pub fn expand(&mut self, text: &str, variables: &brood_api::Env) -> Result<String, String> {
        expand::document(&text.replace('\\', r"\\"), variables, &mut self.0)
    }
}
