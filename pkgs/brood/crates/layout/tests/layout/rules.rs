//! Which crate may depend on which, and which parts of the daemon and of the core may import which.

use crate::imports::Import;
use toml::Table;

/// A crate depends only on crates in later rows.
const LAYERS: &[&[&str]] = &[
    &["cli", "bench", "layout"],
    &["daemon"],
    &["core"],
    &["zygote", "net", "agent"],
    &["worker"],
    &["registry"],
    &["vmm", "pool", "image", "dockerfile", "compose", "config"],
    &["api"],
    &["wire", "memory"],
    &["tape"],
];

/// Dependencies that a crate must not have, whatever the layers allow.
struct Ban {
    crates: &'static [&'static str],
    /// Each name also stands for its family: `hyper` covers `hyper-util`.
    packages: &'static [&'static str],
    reason: &'static str,
}

const BANS: &[Ban] = &[
    Ban {
        crates: &["cli"],
        packages: &["brood-daemon", "brood-core"],
        reason: "the CLI is a client of the HTTP API, and nothing else",
    },
    Ban { crates: &["core"], packages: &["axum", "hyper", "http"], reason: "the core knows nothing of HTTP" },
    Ban {
        crates: &["agent", "worker", "zygote"],
        packages: &["brood-api"],
        reason: "a change to the JSON must not change what guests and workers speak",
    },
];

/// The daemon's top-level modules that each translate one kind of request for the core.
const ADAPTERS: &[&str] = &["v1", "e2b", "previews", "fleet"];
const SERVER: &str = "server";
/// The core's top-level modules. Each imports only from those in later rows. The table in the core's `lib.rs` gives
/// the same order, apart from the helpers at the end.
const CORE_ORDER: &[&[&str]] = &[
    &["lib"],
    &["upkeep"],
    &["parts"],
    &["sandbox"],
    &["pools"],
    &["templates"],
    &["vm"],
    &["host"],
    &["state"],
    &["clock", "support", "error_sources"],
    &["error"],
];

/// Says what is wrong with the dependencies of the crate in the folder `name`. Those of its tests are exempt.
pub fn check_dependencies(name: &str, manifest: &str) -> Vec<String> {
    let layer_of = |name| LAYERS.iter().position(|layer| layer.contains(&name));
    let Some(own_layer) = layer_of(name) else {
        return vec![format!("the crate {name} has no layer; add it to LAYERS in {}", file!())];
    };
    let mut faults = Vec::new();
    let packages = dependencies(&manifest.parse().unwrap());
    for package in &packages {
        let layer = package.strip_prefix("brood-").and_then(layer_of);
        if layer.is_some_and(|layer| layer <= own_layer) {
            faults.push(format!("{name} depends on {package}, which is not in a layer below it"));
        }
        let covers = |banned: &&str| package == banned || package.starts_with(&format!("{banned}-"));
        for ban in BANS {
            if ban.crates.contains(&name) && ban.packages.iter().any(covers) {
                faults.push(format!("{name} depends on {package}, but {}", ban.reason));
            }
        }
    }
    faults
}

/// The packages that a manifest depends on directly, for any target, under their real names.
fn dependencies(manifest: &Table) -> Vec<String> {
    let mut packages = Vec::new();
    for section in ["dependencies", "build-dependencies"] {
        for (name, details) in manifest.get(section).and_then(|it| it.as_table()).into_iter().flatten() {
            let real_name = details.get("package").and_then(|it| it.as_str());
            packages.push(real_name.unwrap_or(name).to_owned());
        }
    }
    for (_, target) in manifest.get("target").and_then(|it| it.as_table()).into_iter().flatten() {
        packages.extend(dependencies(target.as_table().unwrap()));
    }
    packages
}

/// Names each of the daemon's imports that leads from an adapter to another adapter, or to the server.
pub fn check_adapters(imports: &[Import]) -> Vec<String> {
    let mut faults = Vec::new();
    for import in imports {
        let from = top_level_module(&import.from);
        let to = top_level_module(&import.to);
        if ADAPTERS.contains(&from) && from != to && (ADAPTERS.contains(&to) || to == SERVER) {
            faults.push(format!("the adapter {from} must not import {to}:\n  {import}"));
        }
    }
    faults
}

/// Names each of the core's imports that leads up or sideways in [`CORE_ORDER`], and each module that it lacks.
pub fn check_core_order(imports: &[Import]) -> Vec<String> {
    let row_of = |module: &str| CORE_ORDER.iter().position(|row| row.contains(&module));
    let no_row =
        |module: &str| format!("the module {module} has no row; add it to CORE_ORDER in {}", file!());
    let mut faults = Vec::new();
    for import in imports {
        let from = top_level_module(&import.from);
        let to = top_level_module(&import.to);
        // `refuse!` is written in `error.rs`, but an exported macro is named from the crate's root.
        if from == to || (to == "lib" && import.item == "refuse") {
            continue;
        }
        let fault = match (row_of(from), row_of(to)) {
            (None, _) => no_row(from),
            (_, None) => no_row(to),
            (Some(from_row), Some(to_row)) if from_row < to_row => continue,
            _ => format!("{from} must not import {to}, which is not below it:\n  {import}"),
        };
        if !faults.contains(&fault) {
            faults.push(fault);
        }
    }
    faults
}

fn top_level_module(file: &str) -> &str {
    file.split(['/', '.']).next().unwrap()
}
