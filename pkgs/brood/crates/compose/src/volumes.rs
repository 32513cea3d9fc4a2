//! The project's `volumes`, and a service's.

use crate::field::Field;
use crate::model::{Service, Volume};
use brood_api::Mount;
use brood_api::limits;
use std::collections::BTreeMap;

const BIND: &str = "bind mounts are not supported; COPY the files in a Dockerfile, or use a named volume";

pub fn declared(map: &Field, project: &str) -> BTreeMap<String, Volume> {
    let read = |(key, item): (&str, Field)| {
        let mut name = None;
        let mut external = false;
        for (key, field) in item.keys() {
            match key {
                "name" => name = field.text(),
                "external" if field.value.is_object() => {
                    name = field.get("name").text();
                    external = true;
                }
                "external" => external = field.flag(),
                "driver" if field.value == "local" => {}
                "labels" => field.ignored(),
                _ => field.unsupported(),
            }
        }
        let usual = || if external { key.into() } else { format!("{project}_{}", key.to_ascii_lowercase()) };
        let name = name.unwrap_or_else(usual);
        // Another key's volume has an @ in its name.
        if !external {
            item.check(limits::name("volume", &name));
        }
        (key.into(), Volume { name, external })
    };
    map.entries().into_iter().map(read).collect()
}

pub fn read(list: &Field, declared: &BTreeMap<String, Volume>, service: &mut Service) {
    // A later file's takes the place of an earlier one's, which then need not be supported.
    let by_path: BTreeMap<_, _> = list.list().into_iter().map(|item| (path_of(&item), item)).collect();
    for item in by_path.into_values() {
        let Some(mut mount) = (if item.value.is_object() { long(&item) } else { item.parse(short) }) else {
            continue;
        };
        match (&*mount.volume, declared.get(&mount.volume)) {
            (_, Some(volume)) => {
                mount.volume = volume.name.clone();
                service.volumes.push(mount);
            }
            ("", None) => service.unnamed_volumes.push(mount.path),
            (name, None) => item.refuse(&format!("{name:?} is not among the file's top-level volumes")),
        }
    }
    list.check(limits::mounts(&service.volumes));
}

fn path_of<'a>(item: &Field<'a>) -> Option<&'a str> {
    let short = item.value.as_str().map(|text| text.split(':').nth(1).unwrap_or(text));
    short.or(item.value["target"].as_str()).map(|path| path.trim_end_matches('/'))
}

/// `NAME:PATH[:OPTIONS]`.
fn short(text: &str) -> Result<Mount, String> {
    let (volume, rest) = text.split_once(':').unwrap_or(("", text));
    if volume.starts_with(['.', '~']) || volume.contains(['/', '\\']) || rest.starts_with('\\') {
        return Err(BIND.into());
    }
    let (path, options) = rest.split_once(':').unwrap_or((rest, "rw"));
    // The rest are about SELinux, and Docker on a Mac.
    let known = ["ro", "rw", "z", "Z", "cached", "delegated", "consistent"];
    if let Some(option) = options.split(',').find(|option| !known.contains(option)) {
        return Err(format!("the option {option:?} is not supported"));
    }
    Ok(Mount { volume: volume.into(), path: path.into(), read_only: options.split(',').any(|it| it == "ro") })
}

fn long(item: &Field) -> Option<Mount> {
    match item.value["type"].as_str() {
        None | Some("volume") => {}
        Some("bind") => return item.check(Err(BIND.into())),
        Some(kind) => return item.check(Err(format!("the type {kind} is not supported"))),
    }
    let mut mount = Mount { volume: String::new(), path: String::new(), read_only: false };
    for (key, field) in item.keys() {
        match key {
            "source" => mount.volume = field.text().unwrap_or_default(),
            "target" => mount.path = field.text().unwrap_or_default(),
            "read_only" => mount.read_only = field.flag(),
            "volume" => field.keys().iter().for_each(|(_, option)| option.unsupported()),
            "type" | "consistency" => {}
            _ => field.unsupported(),
        }
    }
    Some(mount)
}
