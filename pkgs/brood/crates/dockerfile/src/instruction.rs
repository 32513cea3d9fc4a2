//! Understands one instruction, and refuses what can be refused before variables have values.

use crate::command::Command;
use crate::copy;
use crate::notes::Note;
use crate::outcome::Outcome;
use crate::read::{self, Word, Written};
use crate::text::show;
use crate::words::{self, Flags};

pub enum Parsed {
    From { image: String, platform: Option<String>, name: Option<String> },
    Other(Instruction),
}

/// Its words are not yet expanded.
pub enum Instruction {
    Arg(Vec<(String, Option<String>)>),
    Env(Vec<(String, String)>),
    User(String),
    Workdir(String),
    Shell(Vec<String>),
    Entrypoint(Command),
    Cmd(Command),
    Run(Run),
    Copy(copy::Request),
    Note(Note),
}

pub struct Run {
    pub command: Command,
    /// Whether the command's text is a file to run.
    pub script: bool,
    pub network: bool,
    /// The targets of its cache mounts.
    pub caches: Vec<String>,
}

const KEYWORDS: &str = "ADD ARG CMD COPY ENTRYPOINT ENV EXPOSE FROM HEALTHCHECK LABEL MAINTAINER RUN SHELL \
                        STOPSIGNAL USER VOLUME WORKDIR";

pub fn parse(written: Written, escape: char) -> Outcome<Parsed> {
    let keyword = written.keyword.as_str();
    if keyword == "ONBUILD" {
        return Err(
            "ONBUILD is not supported; put the instruction in the Dockerfile that uses this image".into()
        );
    }
    if !KEYWORDS.split(' ').any(|known| known == keyword) {
        let keyword = show(keyword);
        return Err(format!(
            "`{keyword}` is not an instruction; to continue the line above, end that with {escape}"
        ));
    }
    let (mut flags, text) = Flags::parse(&written.rest, escape);
    if text.is_empty() {
        return Err(format!("{keyword} needs arguments"));
    }
    let instruction = match keyword {
        "FROM" => {
            let from = from(text, flags.one("platform")?);
            return flags.finish(keyword).and(from);
        }
        "ARG" => {
            words::split(text, escape).map(words::argument).collect::<Outcome<_>>().map(Instruction::Arg)
        }
        "ENV" => words::pairs(text, escape).map(Instruction::Env),
        "USER" => Ok(Instruction::User(text.into())),
        "WORKDIR" => Ok(Instruction::Workdir(text.into())),
        "SHELL" => match words::json(text)? {
            Some(shell) if !shell.is_empty() => Ok(Instruction::Shell(shell)),
            _ => Err(r#"SHELL takes a JSON list, such as ["/bin/bash", "-c"]"#.into()),
        },
        "ENTRYPOINT" => Command::parse(text).map(Instruction::Entrypoint),
        "CMD" => Command::parse(text).map(Instruction::Cmd),
        "RUN" => Ok(Instruction::Run(run(text, &mut flags, written.documents, escape)?)),
        "COPY" | "ADD" => {
            Ok(Instruction::Copy(copy::Request::parse(keyword, text, &mut flags, written.documents, escape)?))
        }
        _ => Ok(Instruction::Note(Note::parse(keyword, text, &mut flags, escape)?)),
    };
    flags.finish(keyword).and(instruction).map(Parsed::Other)
}

fn from(text: &str, platform: Option<String>) -> Outcome<Parsed> {
    let (image, name) = match text.split_whitespace().collect::<Vec<_>>()[..] {
        [image] => (image, None),
        [image, word, name] if word.eq_ignore_ascii_case("as") => (image, Some(name.to_ascii_lowercase())),
        _ => {
            return Err(
                "write FROM IMAGE or FROM IMAGE AS NAME, with any comment on a line of its own".into()
            );
        }
    };
    let valid = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_lowercase())
            && name.chars().all(|next| next.is_ascii_alphanumeric() || "-_.".contains(next))
    };
    if let Some(name) = name.as_deref().filter(|name| !valid(name)) {
        return Err(format!(
            "`{}` cannot name a stage; use a letter, then letters, digits and -_.",
            show(name)
        ));
    }
    Ok(Parsed::From { image: image.into(), platform, name })
}

fn run(text: &str, flags: &mut Flags, mut documents: Vec<read::Document>, escape: char) -> Outcome<Run> {
    let network = match flags.one("network")?.as_deref() {
        None | Some("default") => true,
        Some("none") => false,
        Some(other) => {
            return Err(format!("--network={} is not supported; use default or none", show(other)));
        }
    };
    let caches = flags.all("mount")?.iter().map(|mount| cache(mount)).collect::<Outcome<_>>()?;
    let mut command = Command::parse(text)?;
    let mut script = false;
    match &mut command {
        Command::Exec(argv) if argv.is_empty() => return Err("RUN needs a command".into()),
        Command::Exec(_) => {}
        Command::Shell(whole) if matches!(read::with_openers(text, escape)[..], [Word::Opener(_)]) => {
            *whole = documents.pop().map(|document| document.content).unwrap_or_default();
            script = whole.starts_with("#!");
        }
        // The shell reads the documents itself.
        Command::Shell(whole) => {
            documents.iter().for_each(|document| whole.extend(["\n", &document.content, &document.name]));
        }
    }
    Ok(Run { command, script, network, caches })
}

/// The target of a mount, which has to be of an empty cache.
fn cache(mount: &str) -> Outcome<String> {
    let mut kind = "bind";
    let mut target = "";
    let mut unknown = None;
    for option in mount.split(',') {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        match name.to_ascii_lowercase().as_str() {
            "type" => kind = value,
            "target" | "dst" | "destination" => target = value,
            "id" | "sharing" | "mode" | "uid" | "gid" | "ro" | "readonly" | "rw" | "readwrite" => {}
            _ => unknown = Some(name),
        }
    }
    let instead = match (kind.to_ascii_lowercase().as_str(), unknown) {
        ("cache", Some(name)) => {
            return Err(format!("a cache mount's `{}` is not supported; remove it", show(name)));
        }
        ("cache", None) if target.is_empty() => return Err("a cache mount needs target=FOLDER".into()),
        ("cache", None) => return Ok(target.into()),
        ("bind", _) => "COPY the files instead",
        ("secret" | "ssh", _) => "fetch what needs it before the build, and COPY that",
        _ => "remove it, and delete temporary files in the same RUN",
    };
    Err(format!("--mount=type={} is not supported; {instead}", show(kind)))
}

/// A step's title, which shows no variable's value.
pub fn title(written: &Written) -> String {
    let documents = written.documents.iter().map(|document| document.content.as_str());
    let parts = [written.keyword.as_str(), &written.rest].into_iter().chain(documents);
    crate::text::clip(&parts.flat_map(str::split_whitespace).take(200).collect::<Vec<_>>().join(" "), 200)
}
