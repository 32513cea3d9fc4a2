//! `networks`. A project has one, whatever the file calls it.

use crate::field::Field;
use std::collections::BTreeSet;

/// Of a service.
pub fn aliases(networks: &Field) -> Vec<String> {
    let read = |(_, item): (&str, Field)| {
        item.allow_only(&["aliases"]);
        item.get("aliases").list().iter().filter_map(Field::text).collect::<Vec<_>>()
    };
    networks.entries().into_iter().flat_map(read).collect()
}

/// Making one of several would join services that the file keeps apart.
pub fn check<'a>(declared: &Field, services: impl Iterator<Item = &'a Field<'a>>) {
    let mut used = BTreeSet::new();
    for service in services {
        let own = service.get("networks").entries();
        used.extend(own.iter().map(|(name, _)| *name).chain(own.is_empty().then_some("default")));
    }
    if used.len() > 1 {
        let names = Vec::from_iter(used).join(" and ");
        return declared.refuse(&format!("only one is supported, and the services use {names}"));
    }
    for (key, field) in used.iter().flat_map(|name| declared.get(name).keys()) {
        match key {
            "driver" if field.value == "bridge" => {}
            "labels" | "name" => field.ignored(),
            _ => field.unsupported(),
        }
    }
}
