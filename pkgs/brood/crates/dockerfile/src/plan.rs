//! What a build is to do, with every variable expanded.

use brood_api::{Env, ImageNotes};
use serde::Serialize;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("Dockerfile{}: {message}", .line.map(|line| format!(" line {line}")).unwrap_or_default())]
pub struct Error {
    /// Where the instruction begins, counted from 1.
    pub line: Option<usize>,
    pub message: String,
}

/// What a stage inherits from its base, and hands on.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub user: String,
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub working_dir: String,
    /// Empty for `/bin/sh -c`.
    pub shell: Vec<String>,
    pub on_build: Vec<String>,
    pub notes: ImageNotes,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Only those that the target needs, each after the ones that it uses. The last is the target.
    pub stages: Vec<Stage>,
    /// For people: a build argument that no ARG declares, for one.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    /// Of its FROM.
    pub line: usize,
    pub base: Base,
    pub steps: Vec<Step>,
    /// As it stands after the last instruction.
    pub config: Config,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Base {
    Scratch,
    /// As [`crate::Dockerfile::images`] names it.
    Image(String),
    /// An index into [`Plan::stages`].
    Stage(usize),
}

/// An instruction that changes files.
#[derive(Clone, Debug, PartialEq)]
pub struct Step {
    pub line: usize,
    /// For people: the instruction on one line, of up to 200 bytes.
    pub text: String,
    pub action: Action,
}

/// All of it goes into the key under which a step is cached.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Action {
    Run(Run),
    Copy(Copy),
    /// For WORKDIR, or a cache mount. The path is absolute, and the folders that are new belong to the user.
    MakeFolder {
        path: String,
        user: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Run {
    /// Empty when there is a `script`.
    pub argv: Vec<String>,
    /// A here-document that starts with `#!`, and so is run as a file.
    pub script: Option<String>,
    /// The proxy arguments, and over them the stage's ARGs and ENVs, of which the later wins.
    pub env: Env,
    pub user: String,
    /// Absolute.
    pub workdir: String,
    /// False after `--network=none`.
    pub network: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Copy {
    /// Without one, the context.
    pub from: Option<Base>,
    /// Paths or patterns, from the root of that.
    pub sources: Vec<String>,
    /// Here-documents: a file's name, and its content.
    pub inline: Vec<(String, String)>,
    /// Absolute. It ends with `/` if it was written as a folder.
    pub destination: String,
    /// `USER` or `USER:GROUP`, by name or number.
    pub chown: Option<String>,
    pub chmod: Option<u32>,
    /// Whether a source that is a tar archive is unpacked, as by ADD.
    pub unpack: bool,
}
