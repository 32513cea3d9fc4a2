//! Tests the lint itself, on small crates.

use crate::imports::{self, Import};
use crate::{circles, parse, rules};
use std::fs;

fn imports_of(files: &[(&str, &str)]) -> Vec<Import> {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let roots = parse::roots(folder.path());
    imports::between_files(&parse::modules(folder.path(), &roots[0]))
}

fn edges(files: &[(&str, &str)]) -> Vec<String> {
    let mut edges = Vec::from_iter(imports_of(files).iter().map(|it| format!("{} -> {}", it.from, it.to)));
    edges.dedup();
    edges
}

/// The edges of a crate in which `a.rs` holds `code`, and `b.rs` has items that the root re-exports.
fn edges_with(code: &str) -> Vec<String> {
    edges(&[
        ("lib.rs", "mod a; mod b; pub use b::{Thing, make as renamed}; pub use std::fs::File;"),
        ("a.rs", code),
        ("b.rs", "pub struct Thing; pub fn make() {} pub const MAX: u8 = 1; define!(Generated);"),
    ])
}

#[test]
fn every_way_to_name_an_item_is_an_import() {
    for code in [
        "use crate::b::Thing;",
        "use super::b::Thing as _;",
        "use crate::{b::{self, make}};",
        "use crate::b::*;",
        "use crate::b::Generated;",
        "use crate::Thing;",
        "use crate::renamed;",
        "pub use crate::b::Thing;",
        "use crate::b::{self as other}; fn f() { other::make() }",
        "use crate::b; fn f() { self::b::make() }",
        "fn f() { use crate::b; b::make() }",
        "fn f() -> Vec<crate::Thing> { todo!() }",
        "fn f() { crate::Thing::new(); }",
        "fn f() { println!(\"{}\", [crate::b::MAX][0]) }",
        "fn f() { vec![0..crate::b::MAX]; }",
        "macro_rules! m { () => { $crate::b::make() } }",
        "mod inline { use super::super::b::Thing; }",
        "struct S { #[arg(default_value_t = crate::b::MAX)] x: u8 }",
        "struct S { #[serde(default = \"crate::b::make\")] x: u8 }",
        "struct S { #[serde(with = \"crate::b\")] x: u8 }",
        "#[cfg(not(test))] use crate::b::Thing;",
    ] {
        assert_eq!(edges_with(code), ["a.rs -> b.rs"], "{code}");
    }
}

#[test]
fn tests_comments_and_other_crates_are_no_imports() {
    for code in [
        "#[cfg(test)] mod tests { use crate::b::Thing; }",
        "#[cfg(test)] mod tests;",
        "#[test] fn f() { crate::b::make() }",
        "#![cfg(test)] use crate::b::Thing;",
        "/// See [`crate::b::Thing`].\nfn f() { \"crate::b::Thing\"; }",
        "use b::Thing;",
        "use crate::File;",
        "pub(crate) fn f() {}",
    ] {
        assert_eq!(edges_with(code), [""; 0], "{code}");
    }
}

#[test]
fn a_parent_imports_its_child_only_when_its_own_code_uses_it() {
    let with_parent = |parent: &str| {
        edges(&[
            ("main.rs", "mod a;"),
            ("a/mod.rs", &format!("mod child; pub struct Shared; {parent}")),
            ("a/child.rs", "use super::Shared; pub fn run() {}"),
        ])
    };
    for parent in
        ["", "pub use child::run;", "pub use self::child::*;", "pub use child::run; fn f() { m!(x.run()) }"]
    {
        assert_eq!(with_parent(parent), ["a/child.rs -> a/mod.rs"], "{parent}");
    }
    for parent in [
        "fn f() { child::run() }",
        "pub use child::run; fn f() { run() }",
        "pub use child::*; fn f() { run() }",
    ] {
        assert_eq!(with_parent(parent), ["a/child.rs -> a/mod.rs", "a/mod.rs -> a/child.rs"], "{parent}");
    }
}

#[test]
fn re_exports_are_followed_at_any_depth_and_through_globs_that_import_each_other() {
    let files = [
        ("lib.rs", "mod a; #[path = \"elsewhere.rs\"] mod user; pub use a::*;"),
        ("a.rs", "mod b; pub use b::*;"),
        ("a/b/mod.rs", "mod c; pub use c::Deep; use super::*;"),
        ("a/b/c.rs", "pub struct Deep;"),
        ("elsewhere.rs", "use crate::Deep;"),
    ];
    assert_eq!(edges(&files), ["a/b/mod.rs -> a.rs", "elsewhere.rs -> a/b/c.rs"]);
}

#[test]
fn a_call_on_self_imports_the_file_that_has_the_method() {
    for call in ["self.save()", "Self::save(self)", "assert!(self.save())"] {
        let files = [
            ("lib.rs", "mod other; mod saving; mod vm;"),
            ("vm.rs", &*format!("pub struct Vm; impl Vm {{ fn pause(&self) {{ {call} }} }}")),
            ("saving.rs", "impl crate::vm::Vm { fn save(&self) {} }"),
            ("other.rs", "struct Vm; impl Vm { fn save(&self) {} }"),
        ];
        assert_eq!(edges(&files), ["saving.rs -> vm.rs", "vm.rs -> saving.rs"], "{call}");
    }
}

#[test]
fn a_call_on_self_prefers_the_method_in_its_own_file() {
    let device = |kind| {
        format!("impl crate::Device<{kind}> {{ fn poll(&self) {{}} fn run(&self) {{ self.poll() }} }}")
    };
    let files =
        [("lib.rs", "mod a; mod b; struct Device<T>(T);"), ("a.rs", &device("u8")), ("b.rs", &device("u16"))];
    assert_eq!(edges(&files), ["a.rs -> lib.rs", "b.rs -> lib.rs"]);
}

#[test]
fn a_circle_is_named_with_its_imports() {
    let with_c = |c| {
        circles::describe(&imports_of(&[
            ("lib.rs", "mod a; mod b; mod c; use a::A;"),
            ("a.rs", "pub struct A(crate::b::B);"),
            ("b.rs", "\nuse crate::c::C;\npub struct B(C);"),
            ("c.rs", c),
        ]))
    };
    assert_eq!(with_c("pub struct C;"), [""; 0]);
    let expected = "these files import in a circle: a.rs -> b.rs -> c.rs -> a.rs
  a.rs:1 uses `B` of b.rs
  b.rs:2 uses `C` of c.rs
  c.rs:1 uses `A` of a.rs";
    assert_eq!(with_c("pub struct C(Box<crate::a::A>);"), [expected]);
}

#[test]
fn an_adapter_imports_neither_another_nor_the_server() {
    let faults = rules::check_adapters(&imports_of(&[
        ("main.rs", "mod e2b; mod server; mod shared; mod v1;"),
        ("server.rs", "use crate::v1::routes; pub struct Tls;"),
        ("shared.rs", "pub struct Body;"),
        ("v1/mod.rs", "mod files; use crate::shared::Body; pub fn routes() { files::list() }"),
        ("v1/files.rs", "use crate::server::Tls; pub fn list() {}"),
        ("e2b.rs", "use crate::v1::routes;"),
    ]));
    let expected = [
        "the adapter e2b must not import v1:\n  e2b.rs:1 uses `routes` of v1/mod.rs",
        "the adapter v1 must not import server:\n  v1/files.rs:1 uses `Tls` of server.rs",
    ];
    assert_eq!(faults, expected);
}

#[test]
fn a_module_of_the_core_imports_only_from_those_below_it() {
    let faults = rules::check_core_order(&imports_of(&[
        ("main.rs", "mod extra; mod host; mod state; mod vm;"),
        ("extra.rs", "use crate::state::{Db, Store};"),
        ("host.rs", "use crate::state::Db; pub struct Keys;"),
        ("state.rs", "use crate::vm::Worker; pub struct Db; pub struct Store;"),
        ("vm.rs", "use crate::host::Keys; pub struct Worker;"),
    ]));
    assert_eq!(faults.len(), 2, "{faults:?}");
    assert!(faults[0].starts_with("the module extra has no row"), "{faults:?}");
    assert_eq!(
        faults[1],
        "state must not import vm, which is not below it:\n  state.rs:1 uses `Worker` of vm.rs"
    );
}

#[test]
fn a_dependency_that_goes_up_or_sideways_or_is_banned_is_named() {
    for (name, manifest, fault) in [
        ("wire", "[dependencies]\nbrood-api.workspace = true", "not in a layer below"),
        ("net", "[build-dependencies]\nbrood-zygote.workspace = true", "not in a layer below"),
        ("cli", "[dependencies]\nbrood-core.workspace = true", "a client of the HTTP API"),
        ("core", "[dependencies]\nhyper-util = '0.1'", "nothing of HTTP"),
        ("core", "[target.'cfg(unix)'.dependencies]\nweb = { package = 'axum' }", "nothing of HTTP"),
        ("agent", "[dependencies]\nbrood-api.workspace = true", "a change to the JSON"),
        ("newcomer", "", "has no layer"),
    ] {
        let faults = rules::check_dependencies(name, manifest);
        assert!(faults.len() == 1 && faults[0].contains(fault), "{name}: {faults:?}");
    }
    let allowed =
        "[dependencies]\nbrood-api.workspace = true\nhttpdate = '1'\n[dev-dependencies]\naxum = '0.8'";
    assert_eq!(rules::check_dependencies("core", allowed), [""; 0]);
}
