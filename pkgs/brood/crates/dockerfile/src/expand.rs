//! Expands variables and removes quotes, as BuildKit does: like a shell, but with no splitting or commands.

use crate::limits::{self, Budget};
use crate::outcome::Outcome;
use crate::pattern::{Matcher, Token};
use crate::text::show;
use brood_api::Env;
use std::{iter::Peekable, str::Chars};

pub fn word(text: &str, escape: char, variables: &Env, budget: &mut Budget) -> Outcome<String> {
    let chars = text.chars().peekable();
    Expander { chars, escape, variables, budget, quotes: true, limit: limits::WORD, depth: 0 }
        .until(None, false)
}

/// In a here-document, quotes are ordinary characters.
pub fn document(text: &str, variables: &Env, budget: &mut Budget) -> Outcome<String> {
    let chars = text.chars().peekable();
    let limit = limits::TEXT;
    Expander { chars, escape: '\\', variables, budget, quotes: false, limit, depth: 0 }.until(None, false)
}

struct Expander<'a> {
    chars: Peekable<Chars<'a>>,
    escape: char,
    variables: &'a Env,
    budget: &'a mut Budget,
    quotes: bool,
    limit: usize,
    depth: usize,
}

impl Expander<'_> {
    /// A pattern keeps its escapes, each as a backslash.
    fn until(&mut self, end: Option<char>, pattern: bool) -> Outcome<String> {
        let mut text = String::new();
        let mut quote = None;
        loop {
            let next = self.chars.next();
            match (next, quote) {
                (_, None) if next == end => return self.budget.keep([&text]).map(|()| text),
                (None, Some(open)) => return Err(format!("a {open} is not closed; close or escape it")),
                (None, None) => return Err(format!("a ${{ lacks its `{}`", end.unwrap_or('}'))),
                _ if next == quote => quote = None,
                (Some(next), Some('\'')) => text.push(next),
                (Some('"' | '\''), None) if self.quotes => quote = next,
                (Some('$'), _) => text.push_str(&self.dollar()?),
                (Some(escape), _) if escape == self.escape => {
                    let escaped =
                        self.chars.next_if(|&next| quote.is_none() || ['"', '$', escape].contains(&next));
                    match escaped {
                        Some(escaped) if pattern => text.extend(['\\', escaped]),
                        Some(escaped) => text.push(escaped),
                        None if quote.is_some() => text.push(escape),
                        None => {}
                    }
                }
                (Some(next), _) => text.push(next),
            }
            limits::fits(text.len(), self.limit)?;
        }
    }

    fn dollar(&mut self) -> Outcome<String> {
        let braced = self.chars.next_if_eq(&'{').is_some();
        let name = self.name();
        let value = self.variables.get(&name).map(String::as_str);
        self.budget.spend(value.map_or(0, str::len))?;
        if name.is_empty() {
            return if braced { Err("a ${ needs a variable's name after it".into()) } else { Ok("$".into()) };
        }
        if !braced || self.chars.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default().into());
        }
        if self.depth == limits::NESTING {
            return Err(format!("${{}} is nested over {} deep; use an ARG for a part", limits::NESTING));
        }
        self.depth += 1;
        let text = self.modified(&name, value);
        self.depth -= 1;
        text
    }

    fn name(&mut self) -> String {
        if let Some(special) = self.chars.next_if(|&next| "@*#?-$!".contains(next)) {
            return special.into();
        }
        let number = self.chars.peek().is_some_and(char::is_ascii_digit);
        let belongs =
            |next: &char| if number { next.is_ascii_digit() } else { next.is_alphanumeric() || *next == '_' };
        std::iter::from_fn(|| self.chars.next_if(belongs)).collect()
    }

    fn modified(&mut self, name: &str, value: Option<&str>) -> Outcome<String> {
        let colon = self.chars.next_if_eq(&':').is_some();
        let value = value.filter(|value| !(colon && value.is_empty()));
        match self.chars.next() {
            Some('-') => self.until(Some('}'), false).map(|default| value.map_or(default, String::from)),
            Some('+') => self.until(Some('}'), false).map(|other| value.and(Some(other)).unwrap_or_default()),
            Some('?') => {
                let why = self.until(Some('}'), false)?;
                let why = if why.is_empty() { "give it as a build argument" } else { &why };
                value.map(String::from).ok_or_else(|| format!("{} needs a value: {}", show(name), show(why)))
            }
            Some(sign @ ('#' | '%' | '/')) if !colon => {
                let doubled = self.chars.next_if_eq(&sign).is_some();
                let value = value.unwrap_or_default();
                let mut tokens = tokens(&self.until(Some(if sign == '/' { '/' } else { '}' }), true)?);
                self.budget.compare(tokens.len())?;
                if sign == '/' {
                    let new = self.until(Some('}'), false)?;
                    return self.replace(value, &tokens, &new, doubled);
                }
                Ok(if sign == '#' {
                    value[self.matched(&mut Matcher::new(&tokens), value.chars(), doubled)?..].into()
                } else {
                    tokens.reverse();
                    let length = self.matched(&mut Matcher::new(&tokens), value.chars().rev(), doubled)?;
                    value[..value.len() - length].into()
                })
            }
            None => Err("a ${ lacks its `}`".into()),
            Some(_) => Err(format!(
                "this form of ${{{}}} is not supported; use :- - :+ + :? ? # ## % %% / or //, or escape the $",
                show(name)
            )),
        }
    }

    /// How many bytes at the start match, which is 0 if none do.
    fn matched(
        &mut self,
        matcher: &mut Matcher,
        text: impl Iterator<Item = char>,
        longest: bool,
    ) -> Outcome<usize> {
        let mut length = 0;
        let mut best = 0;
        matcher.restart();
        self.budget.compare(matcher.ways())?;
        for next in text {
            if matcher.ways() == 0 || (matcher.matches() && !longest) {
                break;
            }
            matcher.feed(next);
            self.budget.compare(matcher.ways())?;
            length += next.len_utf8();
            if matcher.matches() {
                best = length;
            }
        }
        Ok(best)
    }

    fn replace(&mut self, mut rest: &str, tokens: &[Token], new: &str, all: bool) -> Outcome<String> {
        let mut matcher = Matcher::new(tokens);
        let mut text = String::new();
        while let Some(next) = rest.chars().next() {
            let length = self.matched(&mut matcher, rest.chars(), true)?;
            if length == 0 {
                text.push(next);
                rest = &rest[next.len_utf8()..];
                continue;
            }
            text.push_str(new);
            rest = &rest[length..];
            limits::fits(text.len(), self.limit)?;
            if !all {
                break;
            }
        }
        Ok(text + rest)
    }
}

/// BuildKit's patterns have no `[...]`.
fn tokens(pattern: &str) -> Vec<Token> {
    let mut chars = pattern.chars();
    let token = || {
        Some(match chars.next()? {
            '*' => Token::Any,
            '?' => Token::Class { ranges: Vec::new(), outside: true },
            '\\' => Token::Char(chars.next().unwrap_or('\\')),
            other => Token::Char(other),
        })
    };
    std::iter::from_fn(token).collect()
}
