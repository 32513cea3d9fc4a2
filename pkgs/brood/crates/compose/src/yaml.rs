//! YAML as a tree whose scalars are all null or text, so that `1.10`, `no` and `22:22` stay as written.

use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};
use serde_json::{Map, Value, json};
use std::collections::HashMap;

const MAX_DEPTH: usize = 32;
/// What anchors and aliases may copy, in about the bytes that it takes.
const MAX_COPIED: usize = 8 << 20;

/// A value with the tag `!override` or `!reset` becomes a map with only this key, which no key of Compose is.
pub const REPLACEMENT: &str = "\0";

/// Each document that is not empty. An error starts with its line.
pub fn parse(text: &str) -> Result<Vec<Value>, String> {
    let mut reader =
        Reader { parser: Parser::new_from_str(text), anchors: HashMap::new(), copied: 0, line: 1 };
    reader.documents().map_err(|why| format!("line {}: {why}", reader.line))
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    anchors: HashMap<usize, Value>,
    copied: usize,
    line: usize,
}

impl<'a> Reader<'a> {
    fn next(&mut self) -> Result<Event<'a>, String> {
        let Some(next) = self.parser.next_event() else { return Ok(Event::StreamEnd) };
        self.line = next.as_ref().map_or_else(|error| error.marker().line(), |(_, span)| span.start.line());
        next.map(|(event, _)| event).map_err(|error| error.info().into())
    }

    fn documents(&mut self) -> Result<Vec<Value>, String> {
        let mut documents = Vec::new();
        loop {
            match self.next()? {
                Event::StreamEnd => return Ok(documents),
                Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd => {}
                event => documents.extend(Some(self.node(event, 0)?).filter(|it| !it.is_null())),
            }
        }
    }

    fn node(&mut self, event: Event, depth: usize) -> Result<Value, String> {
        check_depth(depth)?;
        let tag = match &event {
            Event::Scalar(.., tag) | Event::SequenceStart(_, tag) | Event::MappingStart(_, tag) => {
                tag.as_deref()
            }
            _ => None,
        };
        let tag = tag.filter(|tag| !tag.is_yaml_core_schema()).map(|tag| tag.suffix.clone());
        let (value, anchor) = match event {
            Event::Alias(anchor) => {
                let value = self.anchors.get(&anchor).ok_or("an alias lies within its own anchor")?;
                return charge(value, depth, &mut self.copied).map(|()| value.clone());
            }
            Event::Scalar(text, style, anchor, tag) => {
                let is_bare = style == ScalarStyle::Plain && tag.is_none_or(|tag| tag.suffix == "null");
                let is_null = is_bare && ["", "~", "null", "Null", "NULL"].contains(&&*text);
                (if is_null { Value::Null } else { text.into() }, anchor)
            }
            Event::SequenceStart(anchor, _) => (self.list(depth + 1)?, anchor),
            Event::MappingStart(anchor, _) => (self.map(depth + 1)?, anchor),
            _ => return Err("a value is missing".into()),
        };
        let value = match tag.as_deref() {
            None => value,
            Some("override") => json!({ REPLACEMENT: value }),
            Some("reset") => json!({ REPLACEMENT: null }),
            Some(other) => return Err(format!("the tag !{other} is not supported")),
        };
        if anchor != 0 {
            charge(&value, depth, &mut self.copied)?;
            self.anchors.insert(anchor, value.clone());
        }
        Ok(value)
    }

    fn list(&mut self, depth: usize) -> Result<Value, String> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd => return Ok(items.into()),
                event => items.push(self.node(event, depth)?),
            }
        }
    }

    fn map(&mut self, depth: usize) -> Result<Value, String> {
        let mut map = Map::new();
        let mut merged = Vec::new();
        loop {
            let key = match self.next()? {
                Event::MappingEnd => break,
                event => self.node(event, depth)?,
            };
            let Value::String(key) = key else { return Err("a key is not text".into()) };
            if map.contains_key(&key) {
                return Err(format!("the key {key:?} appears twice"));
            }
            let event = self.next()?;
            match (&*key, self.node(event, depth)?) {
                ("<<", Value::Array(several)) => merged.extend(several),
                ("<<", one) => merged.push(one),
                (_, value) => _ = map.insert(key, value),
            }
        }
        for source in merged {
            let Value::Object(source) = source else {
                return Err("<< takes a map, or a list of maps".into());
            };
            source.into_iter().for_each(|(key, value)| _ = map.entry(key).or_insert(value));
        }
        Ok(map.into())
    }
}

fn check_depth(depth: usize) -> Result<(), String> {
    (depth <= MAX_DEPTH).then_some(()).ok_or_else(|| format!("it nests more than {MAX_DEPTH} deep"))
}

/// Counts a copy of `value` against the limits, before it is made.
fn charge(value: &Value, depth: usize, copied: &mut usize) -> Result<(), String> {
    check_depth(depth)?;
    *copied += size_of::<Value>() + value.as_str().map_or(0, str::len);
    if *copied > MAX_COPIED {
        return Err(format!("aliases expand to more than {} MiB", MAX_COPIED >> 20));
    }
    match value {
        Value::Array(items) => items.iter().try_for_each(|item| charge(item, depth + 1, copied)),
        Value::Object(map) => map.iter().try_for_each(|(key, item)| {
            *copied += size_of::<String>() + key.len();
            charge(item, depth + 1, copied)
        }),
        _ => Ok(()),
    }
}
