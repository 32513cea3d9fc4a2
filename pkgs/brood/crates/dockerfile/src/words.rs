//! Splits an instruction's text, before any expansion.

use crate::outcome::Outcome;
use crate::text::show;

/// Up to the first white space, and what follows that.
pub fn first(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim_start()))
}

/// As [`first`], but quotes and escapes, which stay in the word, hold it together.
fn first_quoted(text: &str, escape: char) -> (&str, &str) {
    let mut chars = text.char_indices();
    let mut quote = None;
    while let Some((at, next)) = chars.next() {
        match quote {
            None if next.is_whitespace() => return (&text[..at], text[at..].trim_start()),
            None if matches!(next, '"' | '\'') => quote = Some(next),
            Some(open) if open == next => quote = None,
            None | Some('"') if next == escape => drop(chars.next()),
            _ => {}
        }
    }
    (text, "")
}

pub fn split(text: &str, escape: char) -> impl Iterator<Item = &str> {
    let mut rest = text.trim_start();
    std::iter::from_fn(move || {
        let word;
        (word, rest) = first_quoted(rest, escape);
        (!word.is_empty()).then_some(word)
    })
}

pub fn unquote(word: &str, escape: char) -> String {
    let mut chars = word.chars();
    let mut quote = None;
    let mut plain = String::new();
    while let Some(next) = chars.next() {
        match quote {
            None if matches!(next, '"' | '\'') => quote = Some(next),
            Some(open) if open == next => quote = None,
            None | Some('"') if next == escape => plain.extend(chars.next()),
            _ => plain.push(next),
        }
    }
    plain
}

/// The JSON form. As in Docker, what is not valid JSON is the shell form, such as `[ -f x ]`.
pub fn json(text: &str) -> Outcome<Option<Vec<String>>> {
    let Ok(values) = serde_json::from_str::<Vec<serde_json::Value>>(text) else { return Ok(None) };
    let string = |value| match value {
        serde_json::Value::String(text) if text.contains('\0') => Err("a string holds a NUL".into()),
        serde_json::Value::String(text) => Ok(text),
        _ => Err("the JSON form takes only strings; put each item in double quotes".to_string()),
    };
    values.into_iter().map(string).collect::<Outcome<_>>().map(Some)
}

/// The `--name=value` words that an instruction starts with. Each has to be taken.
pub struct Flags(Vec<(String, Option<String>)>);

impl Flags {
    pub fn parse(mut text: &str, escape: char) -> (Self, &str) {
        let mut flags = Vec::new();
        while let Some(flag) = text.strip_prefix("--") {
            let word;
            (word, text) = first_quoted(flag, escape);
            if word.is_empty() {
                break;
            }
            let word = unquote(word, escape);
            flags.push(match word.split_once('=') {
                Some((name, value)) => (name.into(), Some(value.into())),
                None => (word, None),
            });
        }
        (Self(flags), text)
    }

    pub fn all(&mut self, name: &str) -> Outcome<Vec<String>> {
        let values = self.0.extract_if(.., |flag| flag.0 == name);
        values
            .map(|flag| flag.1.ok_or_else(|| format!("--{name} needs a value, as in --{name}=VALUE")))
            .collect()
    }

    pub fn one(&mut self, name: &str) -> Outcome<Option<String>> {
        let mut values = self.all(name)?;
        if values.len() > 1 {
            return Err(format!("--{name} is given twice; keep one"));
        }
        Ok(values.pop())
    }

    pub fn switch(&mut self, name: &str) -> Outcome<Option<bool>> {
        for flag in self.0.iter_mut().filter(|flag| flag.0 == name) {
            flag.1.get_or_insert_with(|| "true".into());
        }
        let value = self.one(name)?.map(|value| value.to_ascii_lowercase().parse());
        value.transpose().map_err(|_| format!("--{name} takes true or false"))
    }

    pub fn finish(self, keyword: &str) -> Outcome {
        let Some((name, _)) = self.0.first() else { return Ok(()) };
        let instead = match (keyword, name.as_str()) {
            ("RUN", "security") => "remove it, since root in a step's VM has every privilege",
            ("COPY" | "ADD", "parents") => "write a COPY for each folder",
            ("COPY" | "ADD", "exclude") => "list the files in .dockerignore",
            ("ADD", "checksum" | "keep-git-dir") => "download in a RUN, with curl or git",
            ("FROM", _) => "it takes only --platform",
            ("RUN", _) => "it takes --network and --mount=type=cache",
            ("COPY", _) => "it takes --from, --chown, --chmod and --link",
            ("ADD", _) => "it takes --from, --chown, --chmod, --link and --unpack",
            ("HEALTHCHECK", _) => {
                "it takes --interval, --timeout, --start-period, --start-interval and --retries"
            }
            _ => "it takes no flags",
        };
        Err(format!("{keyword} --{} is not supported; {instead}", show(name)))
    }
}

/// Splits `NAME=VALUE`, or takes a bare `NAME`.
pub fn argument(word: &str) -> Outcome<(String, Option<String>)> {
    match word.split_once('=') {
        Some(("", _)) => Err("a name is missing; write NAME=VALUE, with no space around the =".into()),
        Some((name, value)) => Ok((name.into(), Some(value.into()))),
        None => Ok((word.into(), None)),
    }
}

/// `NAME=VALUE ...`, or the older `NAME the rest of the line`.
pub fn pairs(text: &str, escape: char) -> Outcome<Vec<(String, String)>> {
    let name = split(text, escape).next().unwrap_or_default();
    if !name.contains('=') && name != text {
        return Ok(vec![(name.into(), text[name.len()..].trim_start().into())]);
    }
    let pair = |word| match argument(word)? {
        (name, Some(value)) => Ok((name, value)),
        _ => Err(format!("`{}` has no value; write NAME=VALUE, and quote a value with spaces", show(word))),
    };
    split(text, escape).map(pair).collect()
}
