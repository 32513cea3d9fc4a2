//! `.dockerignore`: which files stay out of a build's context.

use crate::pattern::{Matcher, Token};
use std::{iter::Peekable, str::Chars};

const MAX_TEXT: usize = 512 << 10;
const MAX_PATTERN: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct Ignore {
    /// The last that matches decides.
    rules: Vec<Rule>,
}

#[derive(Clone, Debug)]
struct Rule {
    exception: bool,
    tokens: Vec<Token>,
}

#[derive(PartialEq)]
enum Reach {
    /// The path or a parent of it matches.
    Whole,
    /// Something inside it might.
    Below,
    Nothing,
}

impl Ignore {
    pub fn parse(text: &str) -> Result<Ignore, String> {
        if text.len() > MAX_TEXT {
            return Err(format!("it is over {} KiB", MAX_TEXT >> 10));
        }
        let mut rules = Vec::new();
        for (line, number) in crate::text::lines(text).zip(1..) {
            // As in Docker, a `#` after white space starts a pattern.
            if !line.starts_with('#') && !line.trim().is_empty() {
                rules.push(Rule::parse(line.trim()).map_err(|why| format!("line {number}: {why}"))?);
            }
        }
        Ok(Self { rules })
    }

    /// The path is relative, with `/` between its parts.
    pub fn excludes(&self, path: &str) -> bool {
        let decisive = self.rules.iter().rfind(|rule| rule.reach(path) == Reach::Whole);
        !matches!(path, "" | ".") && decisive.is_some_and(|rule| !rule.exception)
    }

    /// Whether an exception could match inside an excluded folder, which then has to be walked.
    pub fn may_include_below(&self, folder: &str) -> bool {
        let decisive = self.rules.iter().rfind(|rule| match rule.reach(folder) {
            Reach::Whole => true,
            Reach::Below => rule.exception,
            Reach::Nothing => false,
        });
        decisive.is_some_and(|rule| rule.exception)
    }
}

impl Rule {
    fn parse(line: &str) -> Result<Self, String> {
        let (exception, pattern) = line.strip_prefix('!').map_or((false, line), |rest| (true, rest.trim()));
        if pattern.is_empty() {
            return Err("`!` needs a pattern after it".into());
        }
        if pattern.len() > MAX_PATTERN {
            return Err(format!("the pattern is over {MAX_PATTERN} bytes"));
        }
        if pattern.contains('\0') {
            return Err("it holds a NUL byte; save the file as UTF-8".into());
        }
        let mut parts = Vec::new();
        for part in pattern.split('/').filter(|part| !matches!(*part, "" | ".")) {
            // A `..` that leaves the context stays, and so matches nothing.
            match parts.last() {
                Some(&last) if part == ".." && last != ".." => drop(parts.pop()),
                None if part == ".." && pattern.starts_with('/') => {}
                _ => parts.push(part),
            }
        }
        let tokens = tokens(&parts.join("/")).ok_or_else(|| {
            format!("`{pattern}` has a broken [...] or ends with \\; write \\[ or \\\\ for the character")
        })?;
        Ok(Self { exception, tokens })
    }

    fn reach(&self, path: &str) -> Reach {
        let mut matcher = Matcher::new(&self.tokens);
        for next in path.trim_end_matches('/').chars().chain(['/']) {
            if next == '/' && matcher.matches() {
                return Reach::Whole;
            }
            matcher.feed(next);
            if matcher.ways() == 0 {
                return Reach::Nothing;
            }
        }
        Reach::Below
    }
}

fn tokens(pattern: &str) -> Option<Vec<Token>> {
    let mut chars = pattern.chars().peekable();
    let mut tokens = Vec::new();
    while let Some(next) = chars.next() {
        tokens.push(match next {
            '*' if chars.next_if_eq(&'*').is_some() => {
                let slash = chars.next_if_eq(&'/').is_some();
                // Docker reads `**.log` as any path with that end.
                let suffix = tokens.is_empty() && !slash && !pattern[2..].contains(['*', '?', '[', '\\']);
                if suffix || chars.peek().is_none() { Token::Any } else { Token::Folders }
            }
            '*' => Token::Name,
            '?' => Token::Class { ranges: vec![('/', '/')], outside: true },
            '[' => class(&mut chars)?,
            '\\' => Token::Char(chars.next()?),
            _ => Token::Char(next),
        });
    }
    Some(tokens)
}

fn class(chars: &mut Peekable<Chars>) -> Option<Token> {
    let member = |chars: &mut Peekable<Chars>| match chars.next()? {
        '\\' => chars.next(),
        '-' | ']' => None,
        other => Some(other),
    };
    let outside = chars.next_if_eq(&'^').is_some();
    let mut ranges = Vec::new();
    while ranges.is_empty() || chars.next_if_eq(&']').is_none() {
        let low = member(chars)?;
        let high = if chars.next_if_eq(&'-').is_some() { member(chars)? } else { low };
        ranges.push((low <= high).then_some((low, high))?);
    }
    Some(Token::Class { ranges, outside })
}
