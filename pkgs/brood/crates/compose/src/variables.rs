//! `$NAME` and `${NAME…}`.

use brood_api::Env;
use serde_json::Value;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

const UNCLOSED: &str = "a ${ is never closed; write $$ for a dollar sign";
const MAX_DEPTH: usize = 32;
/// Of all the values that are put in, which can double with each line of an env file.
const MAX_INSERTED: usize = 16 << 20;

#[derive(Default)]
pub struct Variables {
    pub values: Env,
    /// Those that were used without a value or a default.
    pub unset: RefCell<BTreeSet<String>>,
    inserted: Cell<usize>,
}

impl Variables {
    pub fn new(values: Env) -> Self {
        Self { values, ..Self::default() }
    }

    /// An empty value counts as none.
    pub fn setting(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// `local` supplies what `values` lacks.
    pub fn expand(&self, mut text: &str, local: &Env) -> Result<String, String> {
        self.scan(&mut text, local, 0, true)
    }

    /// Values only, never keys. Each error starts with its path.
    pub fn expand_tree(&self, tree: &mut Value, path: &str, errors: &mut Vec<String>) {
        match tree {
            Value::String(text) => match self.expand(text, &Env::new()) {
                Ok(expanded) => *text = expanded,
                Err(why) => crate::field::note(errors, path, &why),
            },
            Value::Array(items) => items.iter_mut().for_each(|item| self.expand_tree(item, path, errors)),
            Value::Object(map) => map
                .iter_mut()
                .for_each(|(key, it)| self.expand_tree(it, &crate::field::join(path, key), errors)),
            _ => {}
        }
    }

    /// Reads to the end, or within braces past the one that closes. A default that is not `used` is only skipped.
    fn scan(&self, rest: &mut &str, local: &Env, depth: usize, used: bool) -> Result<String, String> {
        if depth > MAX_DEPTH {
            return Err(format!("variables nest more than {MAX_DEPTH} deep"));
        }
        let mut out = String::new();
        let mut braces = 0;
        while let Some(c) = rest.chars().next() {
            *rest = &rest[c.len_utf8()..];
            match c {
                '$' if eat(rest, '$') => out.push('$'),
                '$' if eat(rest, '{') => out += &self.braced(rest, local, depth, used)?,
                '$' => match take_name(rest) {
                    "" => out.push('$'),
                    name if used => out += &self.value(name, local)?,
                    _ => {}
                },
                '}' if depth > 0 && braces == 0 => return Ok(out),
                _ => {
                    braces += i32::from(c == '{') - i32::from(c == '}');
                    out.push(c)
                }
            }
        }
        if depth == 0 { Ok(out) } else { Err(UNCLOSED.into()) }
    }

    fn braced(&self, rest: &mut &str, local: &Env, depth: usize, used: bool) -> Result<String, String> {
        let name = take_name(rest);
        if !name.is_empty() && eat(rest, '}') {
            return if used { self.value(name, local) } else { Ok(String::new()) };
        }
        if rest.is_empty() {
            return Err(UNCLOSED.into());
        }
        let needs_text = eat(rest, ':');
        let Some(operator) = ['-', '?', '+'].into_iter().find(|c| !name.is_empty() && eat(rest, *c)) else {
            return Err(format!(
                "${{{name} is not ${{NAME}}, nor has it :-, -, :?, ?, :+ or + after the name; write $$ for a dollar sign"
            ));
        };
        let is_set =
            self.values.get(name).or(local.get(name)).is_some_and(|it| !(needs_text && it.is_empty()));
        let takes_word = is_set == (operator == '+');
        let word = self.scan(rest, local, depth + 1, used && takes_word)?;
        match (operator, is_set) {
            _ if !used => Ok(String::new()),
            ('?', false) if word.is_empty() => Err(format!("the variable {name} needs a value")),
            ('?', false) => Err(format!("the variable {name} needs a value: {word}")),
            ('-' | '?', true) => self.value(name, local),
            _ => Ok(if takes_word { word } else { String::new() }),
        }
    }

    fn value(&self, name: &str, local: &Env) -> Result<String, String> {
        let Some(value) = self.values.get(name).or(local.get(name)) else {
            self.unset.borrow_mut().insert(name.into());
            return Ok(String::new());
        };
        self.insert(value)
    }

    /// A copy, within the limit.
    pub fn insert(&self, value: &str) -> Result<String, String> {
        self.inserted.set(self.inserted.get().saturating_add(value.len()));
        match self.inserted.get() <= MAX_INSERTED {
            true => Ok(value.into()),
            false => Err(format!("variables expand to more than {} MiB", MAX_INSERTED >> 20)),
        }
    }
}

fn eat(rest: &mut &str, c: char) -> bool {
    rest.strip_prefix(c).map(|after| *rest = after).is_some()
}

fn take_name<'a>(rest: &mut &'a str) -> &'a str {
    let length = rest.bytes().take_while(|c| c.is_ascii_alphanumeric() || *c == b'_').count();
    let name;
    (name, *rest) = rest.split_at(if rest.starts_with(|c: char| c.is_ascii_digit()) { 0 } else { length });
    name
}
