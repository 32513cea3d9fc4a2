//! A file's instructions, grouped by the stage that they belong to.

use crate::instruction::{self, Instruction, Parsed};
use crate::outcome::{At, Outcome};
use crate::plan::Error;
use crate::{limits, read};

/// A Dockerfile as it is written, before any argument is known.
pub struct ParsedFile {
    pub escape: char,
    /// Each ARG before the first FROM, with its line.
    pub globals: Vec<(usize, Declared)>,
    /// Never empty.
    pub sections: Vec<Section>,
}

type Declared = Vec<(String, Option<String>)>;

/// A stage as it is written.
pub struct Section {
    pub line: usize,
    /// In lower case.
    pub name: Option<String>,
    pub image: String,
    pub platform: Option<String>,
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub line: usize,
    pub title: String,
    pub instruction: Instruction,
}

impl ParsedFile {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let (escape, all) = read::read(text)?;
        let mut file = Self { escape, globals: Vec::new(), sections: Vec::new() };
        let mut steps = 0;
        for written in all {
            let line = written.line;
            let title = instruction::title(&written);
            let parsed = instruction::parse(written, escape).at(line)?;
            steps += match &parsed {
                Parsed::Other(Instruction::Run(run)) => 1 + run.caches.len(),
                Parsed::Other(Instruction::Copy(_) | Instruction::Workdir(_)) => 1,
                _ => 0,
            };
            if steps > limits::STEPS {
                return Err(format!("there are over {} steps; join some into one RUN", limits::STEPS))
                    .at(line);
            }
            file.add(line, title, parsed).at(line)?;
        }
        if file.sections.is_empty() {
            return Err(Error::whole("it has no FROM; start with FROM IMAGE".into()));
        }
        Ok(file)
    }

    fn add(&mut self, line: usize, title: String, parsed: Parsed) -> Outcome {
        match (parsed, self.sections.last_mut()) {
            (Parsed::Other(instruction), Some(section)) => {
                section.entries.push(Entry { line, title, instruction })
            }
            (Parsed::Other(Instruction::Arg(declared)), None) => self.globals.push((line, declared)),
            (Parsed::Other(_), None) => return Err("only ARG may come before the first FROM".into()),
            (Parsed::From { image, platform, name }, _) => {
                if let Some(other) = self.sections.iter().find(|other| name.is_some() && other.name == name) {
                    return Err(format!("the stage on line {} has this name too; rename one", other.line));
                }
                if self.sections.len() == limits::STAGES {
                    return Err(format!("there are over {} stages; split the file", limits::STAGES));
                }
                self.sections.push(Section { line, name, image, platform, entries: Vec::new() });
            }
        }
        Ok(())
    }
}
