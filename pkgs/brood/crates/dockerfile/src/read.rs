//! Turns a file's lines into instructions: directives, comments, continuations and here-documents.

use crate::outcome::{At, Outcome};
use crate::plan::Error;
use crate::text::show;
use crate::{limits, words};

/// An instruction whose arguments are not yet understood.
pub struct Written {
    pub line: usize,
    /// In upper case.
    pub keyword: String,
    pub rest: String,
    pub documents: Vec<Document>,
}

pub struct Document {
    pub name: String,
    /// Without the tabs that `<<-` removes.
    pub content: String,
    pub quoted: bool,
}

/// What opens a here-document.
pub struct Opener {
    name: String,
    strip_tabs: bool,
    quoted: bool,
}

pub enum Word<'a> {
    Plain(&'a str),
    Opener(Opener),
}

/// The escape character, and the instructions.
pub fn read(text: &str) -> Result<(char, Vec<Written>), Error> {
    if text.len() > limits::TEXT {
        return Err(Error::whole(format!("it is over {} KiB; move scripts into files", limits::TEXT >> 10)));
    }
    if let Some(index) = crate::text::lines(text).position(|line| line.contains('\0')) {
        return Err("it holds a NUL byte; save the file as UTF-8".into()).at(index + 1);
    }
    let escape = directives(text)?;
    let is_code = |(line, _): &(&str, usize)| !matches!(line.trim_start().chars().next(), None | Some('#'));
    let mut lines = crate::text::lines(text).zip(1..);
    let mut all = Vec::new();
    while let Some((mut part, line)) = lines.find(is_code) {
        let mut joined = String::new();
        while let Some(start) = continued(part, escape) {
            joined.push_str(start);
            part = lines.find(is_code).map_or("", |(next, _)| next);
        }
        joined.push_str(part);
        let (keyword, rest) = words::first(joined.trim());
        let keyword = keyword.to_ascii_uppercase();
        let mut documents = Vec::new();
        let arguments = words::Flags::parse(rest, escape).1;
        if matches!(keyword.as_str(), "RUN" | "COPY" | "ADD") && words::json(arguments).at(line)?.is_none() {
            for word in with_openers(arguments, escape) {
                if let Word::Opener(opener) = word {
                    documents.push(opener.read(lines.by_ref().map(|(text, _)| text)).at(line)?);
                }
            }
        }
        if !keyword.is_empty() {
            all.push(Written { line, keyword, rest: rest.into(), documents });
        }
    }
    Ok((escape, all))
}

/// The line without its last escape character, if that joins it to the next.
fn continued(line: &str, escape: char) -> Option<&str> {
    line.trim_end().strip_suffix(escape).filter(|start| !start.ends_with(escape))
}

/// They end at the first line that is not one. Gives the escape character.
fn directives(text: &str) -> Result<char, Error> {
    let mut escape = '\\';
    let mut seen = Vec::new();
    for (text, line) in crate::text::lines(text).zip(1..) {
        let Some((name, value)) = text.trim().strip_prefix('#').and_then(|rest| rest.split_once('=')) else {
            break;
        };
        let name = name.trim().to_ascii_lowercase();
        match (name.as_str(), value.trim()) {
            (_, "") => break,
            _ if seen.contains(&name) => {
                return Err(format!("`# {name}=` is given twice; keep one")).at(line);
            }
            ("escape", "\\") | ("check", _) => {}
            ("escape", "`") => escape = '`',
            ("escape", _) => return Err("the escape character has to be \\ or `".into()).at(line),
            ("syntax", frontend) => check_frontend(frontend).at(line)?,
            _ => break,
        }
        seen.push(name);
    }
    Ok(escape)
}

fn check_frontend(frontend: &str) -> Outcome {
    let image = words::first(frontend).0;
    let mut parts = image.split_once('@').map_or(image, |(image, _)| image).rsplit('/');
    match (parts.next().and_then(|last| last.split(':').next()), parts.next()) {
        (Some("dockerfile" | "dockerfile-upstream"), Some("docker")) => Ok(()),
        _ => Err(format!("the frontend `{}` is not supported; use docker/dockerfile", show(frontend))),
    }
}

pub fn with_openers(text: &str, escape: char) -> Vec<Word<'_>> {
    let mut words = words::split(text, escape).peekable();
    let mut all = Vec::new();
    let mut arithmetic = false;
    while let Some(word) = words.next() {
        let rest = word.trim_start_matches(|next: char| next.is_ascii_digit()).strip_prefix("<<");
        // In `$((1 << 4))` it is a shift.
        let opener = rest.filter(|_| !arithmetic).and_then(|rest| {
            let (strip_tabs, name) = rest.strip_prefix('-').map_or((false, rest), |name| (true, name));
            let written = if name.is_empty() { words.next_if(|next| !next.contains('<'))? } else { name };
            let name = words::unquote(written, '\\');
            let quoted = name != written;
            (!name.is_empty() && !name.contains('<')).then_some(Opener { name, strip_tabs, quoted })
        });
        if !word.contains(['"', '\'']) {
            arithmetic |= word.contains("((");
        }
        arithmetic &= !word.contains("))");
        all.push(opener.map_or(Word::Plain(word), Word::Opener));
    }
    all
}

impl Opener {
    fn read<'a>(self, lines: impl Iterator<Item = &'a str>) -> Outcome<Document> {
        let mut content = String::new();
        for line in lines {
            let line = if self.strip_tabs { line.trim_start_matches('\t') } else { line };
            if line == self.name {
                return Ok(Document { name: self.name, content, quoted: self.quoted });
            }
            content.extend([line, "\n"]);
        }
        let name = show(&self.name);
        Err(format!("the here-document has no end; add a line of only `{name}`, with no space around it"))
    }
}
