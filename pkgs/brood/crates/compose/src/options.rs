//! What the caller asks for, and what can be wrong with it.

use brood_api::Env;
use std::path::PathBuf;

/// What the command line and the process say.
#[derive(Clone, Debug, Default)]
pub struct Options {
    pub files: Vec<PathBuf>,
    pub name: Option<String>,
    pub env_files: Vec<PathBuf>,
    pub project_directory: Option<PathBuf>,
    pub profiles: Vec<String>,
    /// Only these, and what they depend on. By default, all that the profiles allow.
    pub services: Vec<String>,
    pub current_directory: PathBuf,
    pub environment: Env,
}

/// Everything that is wrong, each with its place.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("; "))]
pub struct Problems(pub Vec<String>);

impl From<String> for Problems {
    fn from(problem: String) -> Self {
        Self(vec![problem])
    }
}
