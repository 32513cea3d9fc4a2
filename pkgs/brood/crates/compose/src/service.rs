//! One service's keys.

use crate::field::Field;
use crate::files::Sources;
use crate::model::{Build, Condition, Dependency, Health, Service, Volume};
use crate::{env_file, machine, networks, ports, values, volumes};
use brood_api::limits;
use brood_api::reference::Location;
use brood_api::{Env, PrivateNetwork, Pull};
use std::collections::BTreeMap;

/// They change neither what a service sees nor what it may do: root in a VM has every privilege.
const HARMLESS: [&str; 9] =
    ["annotations", "attach", "cap_add", "develop", "expose", "init", "labels", "logging", "privileged"];

pub fn read(name: &str, item: &Field, sources: &Sources, declared: &BTreeMap<String, Volume>) -> Service {
    let mut service = Service {
        aliases: vec![name.into()],
        environment: environment(item, sources),
        stop_grace_period_ms: 10_000,
        vcpus: 1,
        memory_mib: 512,
        disk_mib: 4096,
        ..Service::default()
    };
    for (key, field) in item.keys() {
        match key {
            "image" => service.image = field.text().and_then(|text| field.check(image(&text, sources))),
            "build" => service.build = Some(build(&field, sources)),
            "pull_policy" => service.pull = field.parse(pull).unwrap_or_default(),
            "command" => service.command = argv(&field),
            "entrypoint" => service.entrypoint = Some(argv(&field)),
            "user" => service.user = field.text(),
            "working_dir" => service.working_dir = field.text(),
            "ports" => service.ports = ports::read(&field),
            "volumes" => volumes::read(&field, declared, &mut service),
            "healthcheck" => service.healthcheck = health(&field),
            "depends_on" => service.depends_on = field.entries().iter().map(dependency).collect(),
            "stop_signal" => service.stop_signal = field.text(),
            "stop_grace_period" => {
                service.stop_grace_period_ms = field.parse(values::milliseconds).unwrap_or(0)
            }
            "tty" => service.tty = field.flag(),
            "stdin_open" => service.stdin_open = field.flag(),
            "restart" if field.value == "no" => {}
            "restart" => {
                field.warn("ignored; to wait for another service, depend on it with service_healthy")
            }
            "container_name" | "hostname" => {
                field.warn("only gives the service another name on its network");
                service.aliases.extend(field.text().filter(|other| other != name));
            }
            "platform" if field.value == "linux/amd64" => {}
            "environment" | "env_file" | "networks" | "profiles" => {}
            "cpus" | "deploy" | "mem_limit" | "x-brood" => {}
            _ if HARMLESS.contains(&key) => field.ignored(),
            _ => field.unsupported(),
        }
    }
    service.aliases.extend(networks::aliases(&item.get("networks")));
    machine::read(item, &mut service);
    if item.value["build"].is_null() && item.value["image"].as_str().is_none_or(str::is_empty) {
        item.refuse("it needs an image or a build");
    }
    if service.working_dir.as_ref().is_some_and(|path| !path.starts_with('/')) {
        item.get("working_dir").refuse("expected an absolute path");
    }
    item.check(limits::private_network(&PrivateNetwork {
        name: "default".into(),
        aliases: service.aliases.clone(),
    }));
    service
}

fn image(text: &str, sources: &Sources) -> Result<String, String> {
    let Location::Path(mut reference) = text.parse()? else { return Ok(text.into()) };
    reference.path = sources.path(&reference.path);
    Ok(reference.to_string())
}

pub fn build(item: &Field, sources: &Sources) -> Build {
    let mut build = Build::default();
    let mut context = None;
    let mut file = None;
    for (key, field) in item.keys() {
        match key {
            "context" => context = field.text(),
            "dockerfile" => file = field.text(),
            "dockerfile_inline" => build.dockerfile_inline = field.text(),
            "args" => assign(&field, sources, &mut build.args),
            "target" => build.target = field.text(),
            "no_cache" => build.no_cache = field.flag(),
            "cache_from" | "cache_to" | "labels" | "tags" => field.ignored(),
            _ => field.unsupported(),
        }
    }
    if context.as_ref().is_some_and(|it| it.contains("://") || it.starts_with("git@")) {
        item.get("context").refuse("a URL is not supported, only a folder");
    }
    if file.is_some() && build.dockerfile_inline.is_some() {
        item.refuse("give dockerfile or dockerfile_inline, not both");
    }
    build.context = sources.path(context.as_deref().unwrap_or(".").as_ref());
    build.dockerfile = build.context.join(file.as_deref().unwrap_or("Dockerfile")).components().collect();
    build
}

fn pull(text: &str) -> Result<Pull, String> {
    match text {
        "missing" | "if_not_present" | "build" => Ok(Pull::Missing),
        "always" => Ok(Pull::Always),
        "never" => Ok(Pull::Never),
        _ => Err(format!("{text:?} is not supported, only missing, always, never and build")),
    }
}

fn argv(field: &Field) -> Vec<String> {
    match field.value.is_array() {
        true => field.list().iter().map(|word| word.text().unwrap_or_default()).collect(),
        false => field.parse(values::words).unwrap_or_default(),
    }
}

fn environment(service: &Field, sources: &Sources) -> Env {
    let mut env = Env::new();
    // First, so that the files can use them, and again last, since they win.
    assign(&service.get("environment"), sources, &mut env);
    for item in service.get("env_file").list() {
        let mut path = item.clone();
        let mut required = true;
        if item.value.is_object() {
            path = item.get("path");
            for (key, field) in item.keys() {
                match key {
                    "required" => required = field.flag(),
                    "path" => {}
                    _ => field.unsupported(),
                }
            }
        }
        let path = path.parse(|text| Ok(sources.path(text.as_ref())));
        if let Some(path) = path.filter(|path| required || path.exists()) {
            item.check(env_file::read(&path, &sources.variables, &mut env));
        }
    }
    assign(&service.get("environment"), sources, &mut env);
    service.check(limits::env(&env));
    env
}

/// A name without a value passes ours on, and is unset if we have none.
fn assign(map: &Field, sources: &Sources, env: &mut Env) {
    if map.value.is_array() {
        return map.refuse("each item is NAME=VALUE or NAME; quote one that has a colon and a space in it");
    }
    for (name, field) in map.entries() {
        let value = match field.value.is_null() {
            true => sources.variables.values.get(name).cloned(),
            false => Some(field.text().unwrap_or_default()),
        };
        match value {
            Some(value) => env.insert(name.into(), value),
            None => env.remove(name),
        };
    }
}

fn health(item: &Field) -> Health {
    let Health { mut disable, mut check } = Health::default();
    // As in Docker, a zero leaves the image's or the default.
    let time = |field: &Field| field.parse(values::milliseconds).filter(|ms| *ms > 0);
    let shell = |line: String| vec!["/bin/sh".into(), "-c".into(), line];
    for (key, field) in item.keys() {
        match key {
            "test" if field.value.is_array() => match argv(&field).split_first() {
                Some((kind, _)) if kind == "NONE" => disable = true,
                Some((kind, rest @ [_, ..])) if kind == "CMD" => check.command = rest.into(),
                Some((kind, rest @ [line, ..])) if kind == "CMD-SHELL" => {
                    check.command = [&shell(line.clone()), &rest[1..]].concat()
                }
                _ => field.refuse("a list is NONE, or has CMD or CMD-SHELL before a command"),
            },
            "test" => check.command = field.text().map(shell).unwrap_or_default(),
            "interval" => check.interval_ms = time(&field),
            "timeout" => check.timeout_ms = time(&field),
            "start_period" => check.start_period_ms = time(&field),
            "start_interval" => check.start_interval_ms = time(&field),
            "retries" => check.retries = field.parse(values::whole).filter(|count| *count > 0),
            "disable" => disable |= field.flag(),
            _ => field.unsupported(),
        }
    }
    Health { disable, check }
}

fn dependency((name, item): &(&str, Field)) -> (String, Dependency) {
    let mut dependency = Dependency { condition: Condition::ServiceStarted, required: true };
    for (key, field) in item.keys() {
        match (key, field.value.as_str()) {
            ("condition", Some("service_started")) => {}
            ("condition", Some("service_healthy")) => dependency.condition = Condition::ServiceHealthy,
            ("condition", Some("service_completed_successfully")) => {
                dependency.condition = Condition::ServiceCompletedSuccessfully
            }
            ("condition", _) => {
                field.refuse("expected service_started, service_healthy or service_completed_successfully")
            }
            ("required", _) => dependency.required = field.flag(),
            ("restart", _) => field.ignored(),
            _ => field.unsupported(),
        }
    }
    (name.to_string(), dependency)
}
