//! Laying one file over another.

use crate::yaml::REPLACEMENT;
use serde_json::{Map, Value, json};

/// Removes from `base` what `over` tags as replaced or reset, and leaves plain values in `over`.
pub fn clear(base: &mut Value, over: &mut Value) {
    let Value::Object(over) = over else { return };
    over.retain(|key, value| {
        let Some(replacement) = value.get_mut(REPLACEMENT).map(Value::take) else {
            clear(base.get_mut(key).unwrap_or(&mut Value::Null), value);
            return true;
        };
        base.as_object_mut().map(|base| base.remove(key));
        *value = replacement;
        clear(&mut Value::Null, value);
        !value.is_null()
    });
}

/// Gives the keys that have two forms their long one, so that either merges with the other.
pub fn normalise(file: &mut Value) {
    let Some(Value::Object(services)) = file.get_mut("services") else { return };
    for service in services.values_mut() {
        if let Some(build @ Value::String(_)) = service.get_mut("build") {
            *build = json!({ "context": build });
        }
        if let Some(files @ Value::String(_)) = service.get_mut("env_file") {
            *files = json!([files]);
        }
        to_map(service.get_mut("depends_on"), |name| {
            (name.into(), json!({ "condition": "service_started" }))
        });
        to_map(service.get_mut("networks"), |name| (name.into(), Value::Null));
        for pointer in ["/environment", "/build/args"] {
            to_map(service.pointer_mut(pointer), |entry| {
                entry
                    .split_once('=')
                    .map_or((entry.into(), Value::Null), |(name, it)| (name.into(), it.into()))
            });
        }
    }
}

/// What is not a list of text stays, to be refused later.
fn to_map(list: Option<&mut Value>, entry: impl Fn(&str) -> (String, Value)) {
    if let Some(list) = list
        && let Some(items) = list.as_array()
        && let Some(map) = items.iter().map(|item| item.as_str().map(&entry)).collect::<Option<Map<_, _>>>()
    {
        *list = map.into();
    }
}

/// Maps merge and lists grow, but a command line is replaced.
pub fn merge(base: &mut Value, over: Value, path: &[&str]) {
    let replaces = matches!(
        path,
        ["services", _, "command" | "entrypoint"]
            | ["services", _, "healthcheck", "test"]
            | ["services", _, "environment", _]
            | ["services", _, "build", "args", _]
    );
    match (base, over) {
        (base, over) if replaces => *base = over,
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(&key).or_insert(Value::Null), value, &[path, &[&key]].concat());
            }
        }
        (Value::Array(base), Value::Array(over)) => base.extend(over),
        (_, Value::Null) => {}
        (base, over) => *base = over,
    }
}
