//! Reading JSON that a later release may have written.
//!
//! Types that occur in requests refuse unknown fields, so that a misspelt limit is an error. The same types occur in
//! answers and in stored records, where an unknown field must do no harm.

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde::{Serialize, forward_to_deserialize_any};
use serde_json::{Error, Map, Result, Value};

/// Ignores unknown fields, at any depth.
pub fn from_slice<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    T::deserialize(Lenient(&serde_json::from_slice(json)?))
}

/// The fields of a stored record that this release does not know. They go back into it when it is written again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Unknown(Value);

impl Unknown {
    pub fn split<T: DeserializeOwned + Serialize>(json: &[u8]) -> Result<(T, Self)> {
        let stored: Value = serde_json::from_slice(json)?;
        let known = T::deserialize(Lenient(&stored))?;
        let unknown = subtract(stored, &serde_json::to_value(&known)?);
        Ok((known, Self(unknown)))
    }

    pub fn join(&self, known: &impl Serialize) -> Result<String> {
        if self.0.is_null() {
            return serde_json::to_string(known);
        }
        let mut whole = serde_json::to_value(known)?;
        add(&mut whole, &self.0);
        serde_json::to_string(&whole)
    }
}

/// What only `stored` has, or null.
fn subtract(stored: Value, known: &Value) -> Value {
    match (stored, known) {
        (Value::Object(stored), Value::Object(known)) => {
            let mut rest = Map::new();
            for (name, value) in stored {
                let value = match known.get(&name) {
                    Some(known) => subtract(value, known),
                    None => value,
                };
                if !value.is_null() {
                    rest.insert(name, value);
                }
            }
            if rest.is_empty() { Value::Null } else { rest.into() }
        }
        (Value::Array(stored), Value::Array(known)) => {
            let rest: Vec<_> =
                stored.into_iter().zip(known).map(|(item, known)| subtract(item, known)).collect();
            if rest.iter().all(Value::is_null) { Value::Null } else { rest.into() }
        }
        _ => Value::Null,
    }
}

fn add(known: &mut Value, unknown: &Value) {
    match (known, unknown) {
        (Value::Object(known), Value::Object(unknown)) => {
            for (name, value) in unknown {
                known.entry(name).and_modify(|known| add(known, value)).or_insert_with(|| value.clone());
            }
        }
        (Value::Array(known), Value::Array(unknown)) => {
            known.iter_mut().zip(unknown).for_each(|(known, unknown)| add(known, unknown));
        }
        _ => {}
    }
}

/// Shows each struct only the fields that it asks for.
struct Lenient<'a>(&'a Value);

fn entries<'a>(
    fields: impl Iterator<Item = (&'a String, &'a Value)>,
) -> MapDeserializer<'a, impl Iterator<Item = (&'a str, Lenient<'a>)>, Error> {
    MapDeserializer::new(fields.map(|(name, value)| (name.as_str(), Lenient(value))))
}

impl<'a> IntoDeserializer<'a, Error> for Lenient<'a> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'a> Deserializer<'a> for Lenient<'a> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        match self.0 {
            Value::Object(object) => entries(object.iter()).deserialize_any(visitor),
            Value::Array(items) => SeqDeserializer::new(items.iter().map(Lenient)).deserialize_any(visitor),
            plain => plain.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let Value::Object(object) = self.0 else { return self.deserialize_any(visitor) };
        entries(object.iter().filter(|(name, _)| known.contains(&name.as_str()))).deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'a>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.0 {
            Value::Object(object) => visitor.visit_enum(MapAccessDeserializer::new(entries(object.iter()))),
            plain => plain.deserialize_enum(name, variants, visitor),
        }
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &'static str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CreateSandbox, Mount};
    use serde_json::json;

    #[test]
    fn unknown_fields_at_any_depth_are_ignored_and_survive_a_change() {
        let stored = json!({
            "template": "base", "gpu": {"count": 1}, "limits": {"cpus": 0.5, "swap_mib": 9},
            "volumes": [{"volume": "a", "path": "/a"}, {"volume": "b", "path": "/b", "subfolder": "c"}],
        });
        let stored = stored.to_string();
        assert!(serde_json::from_str::<CreateSandbox>(&stored).is_err());
        let (mut known, unknown) = Unknown::split::<CreateSandbox>(stored.as_bytes()).unwrap();
        known.limits.cpus = None;
        known.template = "other".into();

        let written: Value = serde_json::from_str(&unknown.join(&known).unwrap()).unwrap();
        assert_eq!(written["template"], "other");
        assert_eq!(written["gpu"], json!({"count": 1}));
        assert_eq!(written["limits"], json!({"swap_mib": 9}));
        assert_eq!(written["volumes"][1]["subfolder"], "c");
        assert_eq!(written["volumes"][0].get("subfolder"), None);
    }

    #[test]
    fn a_known_field_of_the_wrong_kind_is_still_an_error() {
        assert!(from_slice::<Mount>(br#"{"volume": "a", "path": 1}"#).is_err());
    }
}
