//! Choosing the services, and what must hold between them.

use crate::field::{Field, Report};
use crate::files::Sources;
use crate::model::{Project, Service};
use crate::options::Options;
use crate::{networks, service, volumes};
use brood_api::PublishedPort;
use serde_json::Value;
use std::collections::{BTreeMap, BTreeSet};

const MAX_SERVICES: usize = 256;

/// Services that are not chosen are not read, so what they use need not be supported.
pub fn read(
    name: String,
    tree: &Value,
    sources: &Sources,
    options: &Options,
) -> Result<Project, Vec<String>> {
    let report = Report::default();
    let root = Field::root(tree, &report);
    for (key, field) in root.keys() {
        match key {
            "name" => _ = field.text(),
            "version" => field.ignored(),
            "networks" | "services" | "volumes" => {}
            _ => field.unsupported(),
        }
    }
    let volumes = volumes::declared(&root.get("volumes"), &name);
    let list = root.get("services");
    let all: BTreeMap<_, _> = list.entries().into_iter().collect();
    if !(1..=MAX_SERVICES).contains(&all.len()) {
        list.refuse(&format!("expected 1 to {MAX_SERVICES} of them"));
        return Err(report.errors.take());
    }

    let active: Vec<_> =
        all.iter().filter(|(_, it)| is_active(it, sources, options)).map(|(name, _)| *name).collect();
    let mut wanted = options.services.clone();
    if wanted.is_empty() {
        wanted.extend(active.iter().map(|name| name.to_string()));
    }
    let mut services = BTreeMap::new();
    while let Some(name) = wanted.pop() {
        let Some(item) = all.get(&*name) else {
            list.refuse(&format!("there is no service {name:?}"));
            continue;
        };
        if services.contains_key(&name) {
            continue;
        }
        let mut service = service::read(&name, item, sources, &volumes);
        service.depends_on.retain(|other, it| {
            let is_known = all.contains_key(&**other);
            if !is_known && it.required {
                item.get("depends_on").refuse(&format!("there is no service {other:?}"));
            }
            is_known && (it.required || active.contains(&&**other) || options.services.contains(other))
        });
        // One service often builds the image that others name.
        let builds_it =
            |other: &&Field| other.value["image"] == item.value["image"] && !other.value["build"].is_null();
        if service.build.is_none()
            && service.image.is_some()
            && let Some(builder) = all.values().find(builds_it)
        {
            service.build = Some(service::build(&builder.get("build"), sources));
        }
        wanted.extend(service.depends_on.keys().cloned());
        services.insert(name, service);
    }

    let order = list.check(order(&services)).unwrap_or_default();
    check_volumes(&services, &root.get("volumes"));
    check_ports(&services, &list);
    networks::check(&root.get("networks"), services.keys().map(|name| &all[&**name]));
    let defined = all.keys().map(|name| name.to_string()).collect();
    let [errors, mut warnings] =
        [&report.errors, &report.warnings].map(|notes| Vec::from_iter(BTreeSet::from_iter(notes.take())));
    let unset = sources.variables.unset.take();
    warnings.extend(unset.iter().map(|name| format!("the variable {name} is not set, and counts as empty")));
    if errors.is_empty() {
        Ok(Project { name, services, volumes, order, defined, warnings })
    } else {
        Err(errors)
    }
}

fn is_active(service: &Field, sources: &Sources, options: &Options) -> bool {
    let mut active: Vec<_> = options.profiles.iter().map(String::as_str).collect();
    if active.is_empty() {
        active.extend(
            sources.variables.setting("COMPOSE_PROFILES").unwrap_or_default().split(',').map(str::trim),
        );
    }
    let own: Vec<_> = service.get("profiles").list().iter().filter_map(Field::text).collect();
    own.is_empty() || active.contains(&"*") || own.iter().any(|profile| active.contains(&&**profile))
}

fn order(services: &BTreeMap<String, Service>) -> Result<Vec<String>, String> {
    let mut order = Vec::new();
    let mut left: BTreeSet<_> = services.keys().collect();
    while let Some(&first) = left.first() {
        // Following what is still left ends at a service that needs none of it, or goes round.
        let mut path = vec![first];
        while let Some(next) = services[path[path.len() - 1]].depends_on.keys().find(|it| left.contains(it)) {
            if let Some(start) = path.iter().position(|it| *it == next) {
                let cycle: Vec<_> = path[start..].iter().chain([&next]).map(|it| it.as_str()).collect();
                return Err(format!("depends_on has a cycle: {}", cycle.join(" -> ")));
            }
            path.push(next);
        }
        order.extend(path.pop().and_then(|last| left.take(last)).cloned());
    }
    Ok(order)
}

fn check_volumes(services: &BTreeMap<String, Service>, field: &Field) {
    let mut users = BTreeMap::<&str, (BTreeSet<&str>, bool)>::new();
    for (name, service) in services {
        for mount in &service.volumes {
            let (names, is_written) = users.entry(&mount.volume).or_default();
            names.insert(name);
            *is_written |= !mount.read_only;
        }
    }
    for (volume, (names, _)) in
        users.into_iter().filter(|(_, (names, is_written))| *is_written && names.len() > 1)
    {
        let names = Vec::from_iter(names).join(" and ");
        field.refuse(&format!("{names} share {volume}, but a volume has one writer, or only readers (:ro)"));
    }
}

fn check_ports(services: &BTreeMap<String, Service>, field: &Field) {
    let mut taken = BTreeMap::<u16, Vec<(&str, &PublishedPort)>>::new();
    for (name, service) in services {
        for port in service.ports.iter().filter(|port| port.host_port != 0) {
            let covers = |a: &PublishedPort, b: &PublishedPort| match (&a.host_address, &b.host_address) {
                (None, Some(address)) => !address.contains(':'),
                (a, b) => a == b,
            };
            let others = taken.entry(port.host_port).or_default();
            if let Some((other, _)) = others.iter().find(|(_, it)| covers(it, port) || covers(port, it)) {
                field
                    .get(name)
                    .get("ports")
                    .refuse(&format!("{other} has the host's port {} already", port.host_port));
            }
            others.push((name, port));
        }
    }
}
