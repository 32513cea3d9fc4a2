//! Reloading the configuration, and the templates that it declares.

use crate::support::{Host, until, until_eq, until_some};
use brood_api::{Source, Template};
use serde_json::json;
use std::collections::BTreeMap;
use std::fs;

const DECLARED: &str = "[templates.declared]\nimage = '$IMAGE'\n";

fn declared_names(host: &Host) -> Vec<String> {
    let templates: Vec<Template> = host.get("/v1/templates");
    templates.into_iter().filter(|template| template.declared).map(|template| template.name).collect()
}

fn first_error(host: &Host) -> String {
    until_some(|| host.describe().config_errors.into_iter().next())
}

#[test]
fn a_reload_reconciles_what_is_declared_and_leaves_the_rest_alone() {
    let host = Host::new();
    let id = host.create("base");
    host.fill_pool("base", json!({ "hot": 2 }));
    let members = host.member_ids("base");

    host.reload(&format!("{DECLARED}hot = 1\nenv.VERSION = '1'"));
    assert_eq!(host.run("declared", "echo $VERSION"), "1");
    assert_eq!(host.full_pool("declared").hot, 1);
    assert_eq!(declared_names(&host), ["declared"]);
    host.ask("DELETE /v1/templates/declared").fails_with("declared in the configuration");
    host.set_pool("declared", json!({ "hot": 2 })).fails_with("declared in the configuration");
    host.try_build("declared", json!({})).fails_with("declared in the configuration");

    host.reload(&format!("{DECLARED}parked = 2\nenv.VERSION = '2'"));
    host.await_pool("declared", |pool| pool.parked == 2);
    assert_eq!(host.run("declared", "echo $VERSION"), "2");

    host.reload(DECLARED);
    until_eq(|| Vec::from_iter(host.pools().into_iter().map(|pool| pool.template)), ["base"]);
    host.reload("");
    until_eq(|| host.template_names(), ["base"]);
    assert_eq!(host.member_ids("base"), members);
    assert_eq!(host.exec(&id, "echo on"), "on");
}

#[test]
fn a_declaration_does_not_take_a_name_from_the_api() {
    let host = Host::empty("");
    let made = host.build("declared", json!({ "env": { "FROM": "api" } }));
    host.restart_with(DECLARED);
    assert!(first_error(&host).contains("made through the API"));
    assert_eq!(host.template("declared").id, made.id);
    host.ask("DELETE /v1/templates/declared").succeeds();
    until_eq(|| declared_names(&host), ["declared"]);
    until(|| host.describe().config_errors.is_empty());
}

#[test]
fn a_bad_configuration_is_refused_and_changes_nothing() {
    let host = Host::empty(DECLARED);
    assert_eq!(host.run("declared", "echo built"), "built");
    host.reload("max_sandboxes = 0");
    let text = fs::read_to_string(host.path("config.toml")).unwrap();
    assert!(first_error(&host).contains(&format!("line {}", text.lines().count())));
    host.reload("kernel = '/absent'");
    assert!(first_error(&host).contains("cannot read the guest kernel /absent"));

    host.reload("[templates.declared]\nimage = 'oci:/absent'");
    assert!(until_some(|| host.template("declared").last_error).contains("/absent"));
    assert_eq!(host.run("declared", "echo still"), "still");
    host.reload(&format!("{DECLARED}[templates.new]\nimage = 'oci:/absent'"));
    host.try_run("new", "true").fails_with("the declared template new cannot be built");
}

#[test]
fn a_pool_rolls_over_to_a_new_agent_without_emptying_and_not_at_all_to_a_broken_one() {
    let host = Host::new();
    host.fill_pool("base", json!({ "hot": 4 }));
    let old = host.member_ids("base");
    let stays_full = |pool: &brood_api::Pool| assert!(pool.hot >= 4, "{pool:?}");

    fs::write(host.path("broken-agent"), "a broken agent").unwrap();
    host.reload("agent = '$FOLDER/broken-agent'");
    let pool = host.await_pool("base", |pool| {
        stays_full(pool);
        pool.last_error.is_some()
    });
    assert!(pool.last_error.unwrap().contains("panicked"));
    assert!(pool.members.iter().all(|member| member.outdated));
    assert_eq!(host.member_ids("base"), old);

    fs::write(host.path("new-agent"), "a new agent").unwrap();
    let first_successor = host.machine.trap("Label");
    host.reload("agent = '$FOLDER/new-agent'");
    first_successor.wait();
    stays_full(&host.pool("base"));
    first_successor.release();
    host.await_pool("base", |pool| {
        stays_full(pool);
        pool.members.iter().all(|member| !old.contains(&member.id))
    });
    assert!(host.full_pool("base").members.iter().all(|member| !member.outdated));
}

#[test]
fn what_a_worker_runs_is_a_gc_root_for_as_long_as_it_lives() {
    let host = Host::with("gc_root = '/release/1'");
    let pinned = || -> BTreeMap<String, String> {
        let read = |id: String| Some((id.clone(), fs::read_link(host.path("gc-roots").join(id)).ok()?));
        let links = host.names_in("gc-roots").into_iter().filter_map(read);
        links.map(|(id, release)| (id, release.display().to_string())).collect()
    };
    host.fill_pool("base", json!({ "hot": 2 }));
    let id = host.create_with(json!({ "template": "base", "source": Source::Cold })).id;
    std::os::unix::fs::symlink("/release/0", host.path("gc-roots/fromthelastboot")).unwrap();

    host.restart_with("gc_root = '/release/2'");
    let older = || Vec::from_iter(pinned().into_iter().filter(|(_, release)| release != "/release/2"));
    until_eq(older, [(id.clone(), "/release/1".to_owned())]);
    assert!(host.member_ids("base").iter().all(|member| pinned().contains_key(member)));
    host.remove(&id).succeeds();
    until(|| !pinned().contains_key(&id));
}

#[test]
fn a_declared_templates_limits_are_the_defaults_and_bad_ones_are_refused() {
    let host = Host::empty(&format!("{DECLARED}limits = {{ cpus = 1, processes = 9 }}"));
    let create = |limits| host.try_create(json!({ "template": "declared", "limits": limits }));
    let limits = create(json!({ "cpus": 2 })).json::<brood_api::Sandbox>().limits;
    assert_eq!(json!(limits), json!({ "cpus": 2.0, "processes": 9 }));
    for (name, value) in [("cpus", 0), ("processes", 0), ("disk_iops", 0), ("console_kib", 257)] {
        create(json!({ name: value })).fails_with("and must be");
    }
}
