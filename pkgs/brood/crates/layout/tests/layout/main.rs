//! Keeps the workspace's imports running one way. `cargo test -p brood-layout` reads the sources and builds none.
//!
//! [`rules`] says what may import what. [`parse`] and [`mentions`] read a crate's modules, [`imports`] works out
//! which file uses which, and [`circles`] looks for circles among those.

mod circles;
mod fixtures;
mod imports;
mod mentions;
mod parse;
mod rules;

use std::fs;
use std::path::Path;

fn crates_folder() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The name of each crate's folder.
fn crate_names() -> Vec<String> {
    let entries = fs::read_dir(crates_folder()).unwrap().map(Result::unwrap);
    let crates = entries.filter(|entry| entry.path().join("Cargo.toml").exists());
    let mut names: Vec<String> = crates.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn assert_none(faults: &[String]) {
    assert!(faults.is_empty(), "\n\n{}\n", faults.join("\n\n"));
}

#[test]
fn imports_within_each_crate_run_one_way() {
    let mut faults = Vec::new();
    let names = crate_names().into_iter();
    for name in names {
        let sources = crates_folder().join(&name).join("src");
        for root in parse::roots(&sources) {
            let imports = imports::between_files(&parse::modules(&sources, &root));
            let mut found = circles::describe(&imports);
            if name == "daemon" {
                found.extend(rules::check_adapters(&imports));
            }
            if name == "core" {
                found.extend(rules::check_core_order(&imports));
            }
            faults.extend(found.iter().map(|fault| format!("crates/{name}/src: {fault}")));
        }
    }
    assert_none(&faults);
}

#[test]
fn crates_depend_only_downwards() {
    let mut faults = Vec::new();
    for name in crate_names() {
        let manifest = fs::read_to_string(crates_folder().join(&name).join("Cargo.toml")).unwrap();
        faults.extend(rules::check_dependencies(&name, &manifest));
    }
    assert_none(&faults);
}
