//! Env files, as Compose reads them.

use crate::variables::Variables;
use brood_api::Env;
use std::path::Path;

/// Adds the file's variables to `env`. Its values can use `variables`, and after those what is in `env` so far.
pub fn read(path: &Path, variables: &Variables, env: &mut Env) -> Result<(), String> {
    let text = crate::text_file::read(path)?;
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let line = || text[..text.len() - rest.len()].matches('\n').count() + 1;
        let after = statement(rest, variables, env)
            .map_err(|why| format!("{}: line {}: {why}", path.display(), line()))?;
        rest = after.trim_start();
    }
    Ok(())
}

/// Returns what follows it. No error quotes the text, which may be a secret.
fn statement<'a>(text: &'a str, variables: &Variables, env: &mut Env) -> Result<&'a str, String> {
    let is_blank = |c: char| c.is_whitespace() && c != '\n';
    if text.starts_with('#') {
        return Ok(split_line(text).1);
    }
    let text = text.strip_prefix("export").filter(|it| it.starts_with(is_blank)).unwrap_or(text);
    let (name, rest) = text.split_at(text.find(['=', ':', '\n']).unwrap_or(text.len()));
    let name = name.trim();
    if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_.-[]".contains(c)) {
        return Err("expected NAME=VALUE, with a name of letters, digits, '_', '.' and '-'".into());
    }
    let Some(rest) = rest.strip_prefix(['=', ':']) else {
        if let Some(value) = variables.values.get(name) {
            env.insert(name.into(), variables.insert(value)?);
        }
        return Ok(rest);
    };
    let start = rest.trim_start_matches(is_blank);
    let (value, rest) = match start.chars().next() {
        Some('\'') => unquote(&start[1..], '\'')?,
        Some('"') => {
            let (value, rest) = unquote(&start[1..], '"')?;
            (variables.expand(&value, env)?, rest)
        }
        _ => {
            let (line, rest) = split_line(start);
            let value = line.split_once(" #").map_or(line, |(value, _)| value);
            (variables.expand(value.trim_end(), env)?, rest)
        }
    };
    env.insert(name.into(), value);
    Ok(rest)
}

fn split_line(text: &str) -> (&str, &str) {
    text.split_once('\n').unwrap_or((text, ""))
}

/// The value, and what follows the closing quote.
fn unquote(text: &str, quote: char) -> Result<(String, &str), String> {
    let mut value = String::new();
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        if c == quote {
            let after = chars.as_str().trim_start_matches([' ', '\t']);
            if !after.is_empty() && !after.starts_with(['\n', '#']) {
                return Err(format!(
                    "text follows the closing {quote}; write \\{quote} for one within the value"
                ));
            }
            return Ok((value, after));
        }
        match (c == '\\').then(|| chars.next()).flatten() {
            None => value.push(c),
            Some(next) if next == quote => value.push(quote),
            Some(next) if quote == '\'' => value.extend([c, next]),
            Some('$') => value += "$$",
            Some(next) => match "abfnrtv\\".find(next) {
                Some(index) => value.push(b"\x07\x08\x0c\n\r\t\x0b\\"[index].into()),
                None => value.extend([c, next]),
            },
        }
    }
    Err(format!("a {quote} is never closed"))
}
