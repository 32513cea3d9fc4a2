//! The fields of a request that brood does not know. They are refused, so that no option is silently ignored.

use super::errors::unsupported;
use brood_core::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use std::collections::BTreeMap;

/// The values have no type, because a later SDK may send anything.
#[derive(Default, Serialize, Deserialize)]
pub struct UnknownFields(BTreeMap<String, Value>);

impl UnknownFields {
    /// Refuses the first field that asks for something.
    pub fn check(&self) -> Result<()> {
        self.check_allowing(&[])
    }

    /// Also lets a field pass with the given value, which describes what brood does anyway.
    pub fn check_allowing(&self, allowed: &[(&str, Value)]) -> Result<()> {
        for (name, value) in &self.0 {
            let is_allowed = allowed.iter().any(|(known, usual)| known == name && usual == value);
            if is_allowed || is_empty(value) {
                continue;
            }
            // Only a boolean is repeated, because another value may be a secret.
            return Err(match value {
                Value::Bool(value) => unsupported(format_args!("`{name}: {value}`")),
                _ => unsupported(format_args!("`{name}`")),
            });
        }
        Ok(())
    }
}

/// The SDKs send an empty value for some options that their user left out.
fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

#[test]
fn a_field_that_is_not_understood_is_named_unless_it_asks_for_nothing() {
    let check = |text| {
        let fields: UnknownFields = serde_json::from_str(text).unwrap();
        let allowed = [("memory", true.into()), ("cpuCount", 2_u8.into())];
        fields.check_allowing(&allowed).map_err(|error| error.to_string())
    };
    assert_eq!(check(r#"{"mcp": null, "rules": {}, "ports": [], "team": ""}"#), Ok(()));
    assert_eq!(check(r#"{"memory": true, "cpuCount": 2}"#), Ok(()));
    assert_eq!(check(r#"{"memory": false}"#).unwrap_err(), "brood does not support `memory: false`");
    assert_eq!(check(r#"{"cpuCount": 0}"#).unwrap_err(), "brood does not support `cpuCount`");
    assert_eq!(check(r#"{"iam": {"token": "secret"}}"#).unwrap_err(), "brood does not support `iam`");
}
