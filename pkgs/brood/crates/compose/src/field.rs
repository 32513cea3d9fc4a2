//! Walking the tree, and noting every problem with its path.

use serde_json::Value;
use std::cell::RefCell;

/// Of the errors, and of the warnings.
const MAX_NOTES: usize = 200;
const MAX_PATH_CHARS: usize = 200;

#[derive(Default)]
pub struct Report {
    pub errors: RefCell<Vec<String>>,
    pub warnings: RefCell<Vec<String>>,
}

pub fn note(notes: &mut Vec<String>, path: &str, text: &str) {
    if notes.len() < MAX_NOTES {
        notes.push(if path.is_empty() { text.into() } else { format!("{path}: {text}") });
    }
}

pub fn join(path: &str, key: &str) -> String {
    path.chars().chain((!path.is_empty()).then_some('.')).chain(key.chars()).take(MAX_PATH_CHARS).collect()
}

#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
    report: &'a Report,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value, report: &'a Report) -> Self {
        Self { value, path: String::new(), report }
    }

    /// Null if it is missing.
    pub fn get(&self, key: &str) -> Self {
        Self { value: &self.value[key], path: join(&self.path, key), report: self.report }
    }

    pub fn refuse(&self, why: &str) {
        note(&mut self.report.errors.borrow_mut(), &self.path, why);
    }

    pub fn warn(&self, what: &str) {
        note(&mut self.report.warnings.borrow_mut(), &self.path, what);
    }

    pub fn unsupported(&self) {
        self.refuse("not supported");
    }

    pub fn allow_only(&self, known: &[&str]) {
        self.keys().iter().filter(|(key, _)| !known.contains(key)).for_each(|(_, field)| field.unsupported());
    }

    pub fn ignored(&self) {
        self.warn("ignored");
    }

    pub fn check<T>(&self, outcome: Result<T, String>) -> Option<T> {
        outcome.map_err(|why| self.refuse(&why)).ok()
    }

    pub fn parse<T>(&self, read: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        self.check(self.value.as_str().ok_or_else(|| "expected a single value".into()).and_then(read))
    }

    /// An empty one, as an unset variable leaves, counts as none.
    pub fn text(&self) -> Option<String> {
        self.parse(|text| Ok(text.to_owned())).filter(|text| !text.is_empty())
    }

    pub fn flag(&self) -> bool {
        let read = |text: &str| match &*text.to_ascii_lowercase() {
            "true" | "yes" | "y" | "on" => Ok(true),
            "false" | "no" | "n" | "off" => Ok(false),
            _ => Err(format!("{text:?} is not true or false")),
        };
        self.parse(read).unwrap_or_default()
    }

    pub fn list(&self) -> Vec<Self> {
        if !self.value.is_array() && !self.value.is_null() {
            self.refuse("expected a list");
        }
        let item =
            |(index, value)| Self { value, path: format!("{}[{index}]", self.path), report: self.report };
        self.value.as_array().into_iter().flatten().enumerate().map(item).collect()
    }

    /// Of a map whose keys are the user's.
    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        if !self.value.is_object() && !self.value.is_null() {
            self.refuse("expected a map of KEY: VALUE");
        }
        self.value.as_object().into_iter().flatten().map(|(key, _)| (&**key, self.get(key))).collect()
    }

    /// Of a map whose keys are Compose's: without other tools' extensions, and those that have no value.
    pub fn keys(&self) -> Vec<(&'a str, Self)> {
        let mut keys = self.entries();
        keys.retain(|(key, field)| !field.value.is_null() && (*key == "x-brood" || !key.starts_with("x-")));
        keys
    }
}
