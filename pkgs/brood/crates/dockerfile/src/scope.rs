//! The variables that an instruction's words are expanded with.

use crate::expand;
use crate::limits::Budget;
use crate::outcome::Outcome;
use crate::text::show;
use brood_api::Env;

pub struct Scope<'a> {
    /// Those of ARG and ENV alike. As in BuildKit, the later of the two wins.
    pub variables: Env,
    pub escape: char,
    pub budget: &'a mut Budget,
}

impl Scope<'_> {
    pub fn word(&mut self, text: &str) -> Outcome<String> {
        expand::word(text, self.escape, &self.variables, self.budget)
    }

    /// Expands names and values. No pair sees another's new value.
    pub fn pairs(&mut self, pairs: &[(String, String)]) -> Outcome<Vec<(String, String)>> {
        let pair = |(name, value): &(String, String)| match self.word(name)? {
            empty if empty.is_empty() => Err(format!("the name `{}` comes out empty", show(name))),
            name => Ok((name, self.word(value)?)),
        };
        pairs.iter().map(pair).collect()
    }

    /// Follows an ARG. Its value is the one given, or else its default, or else the global one.
    pub fn declare(&mut self, declared: &[(String, Option<String>)], given: &Env, globals: &Env) -> Outcome {
        for (name, default) in declared {
            let value = match (given.get(name), default) {
                (Some(value), _) => Some(value.clone()),
                (None, Some(default)) => Some(self.word(default)?),
                (None, None) => globals.get(name).cloned(),
            };
            self.budget.keep(&value)?;
            self.variables.extend(value.map(|value| (name.clone(), value)));
        }
        Ok(())
    }
}
