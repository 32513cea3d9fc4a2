//! The command of a RUN, CMD, ENTRYPOINT or HEALTHCHECK, in either of its forms.

use crate::outcome::Outcome;
use crate::{limits, words};

pub enum Command {
    Shell(String),
    Exec(Vec<String>),
}

impl Command {
    pub fn parse(text: &str) -> Outcome<Self> {
        Ok(words::json(text)?.map_or_else(|| Self::Shell(text.into()), Self::Exec))
    }

    pub fn argv(&self, shell: &[String]) -> Outcome<Vec<String>> {
        let argv = match self {
            Self::Exec(argv) => argv.clone(),
            Self::Shell(text) if shell.is_empty() => vec!["/bin/sh".into(), "-c".into(), text.clone()],
            Self::Shell(text) => shell.iter().chain([text]).cloned().collect(),
        };
        argv.iter().try_for_each(|word| limits::fits(word.len(), limits::WORD))?;
        Ok(argv)
    }
}
