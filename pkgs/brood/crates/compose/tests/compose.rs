//! What Compose files mean, and what is refused. Scenarios cover what the CLI does with a project.

use brood_compose::{Condition, Options, Project, Service};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::{Value, json};
use std::fs;

const SHOP: &str = r#"name: shop
x-common: &common
  environment: { MODE: "${MODE:-test}" }
services:
  web:
    <<: *common
    build: { context: web, args: [RELEASE=7] }
    command: python -c 'print("a b")'
    ports: ["127.0.0.1:8080:80", { target: 443 }]
    depends_on:
      cache: { condition: service_healthy }
  cache:
    image: redis:7
    volumes: [data:/data, /scratch]
    healthcheck: { test: [CMD, redis-cli, ping], interval: 1m30s }
volumes:
  data:
"#;

/// From the files of a folder called `My App`. The error has every problem.
fn load_with(files: &[(&str, &str)], options: Options) -> Result<Project, String> {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("My App");
    fs::create_dir(&folder).unwrap();
    files.iter().for_each(|(name, text)| fs::write(folder.join(name), text).unwrap());
    let environment = [("SET", "set"), ("EMPTY", "")].map(|(name, it)| (name.into(), it.into())).into();
    brood_compose::load(&Options { current_directory: folder, environment, ..options })
        .map_err(|it| it.to_string())
}

fn load(text: &str) -> Result<Project, String> {
    load_with(&[("compose.yaml", text)], Options::default())
}

/// The only one, with these keys beside its image.
fn service(keys: &str, files: &[(&str, &str)]) -> Result<Service, String> {
    let text = format!("services: {{ a: {{ image: x, {keys} }} }}");
    let project = load_with(&[&[("compose.yaml", &*text)], files].concat(), Options::default());
    project.map(|mut it| it.services.remove("a").unwrap())
}

fn shown(value: impl serde::Serialize) -> Value {
    serde_json::to_value(value).unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, String>, cause: &str) {
    let error = outcome.unwrap_err();
    assert!(error.contains(cause), "{error:?} lacks {cause:?}");
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    for text in [SHOP.into(), format!("\u{feff}{}", SHOP.replace('\n', " # Remark.\r\n"))] {
        let project = load(&text).unwrap();
        assert_eq!((&*project.name, project.order.join(" ")), ("shop", "cache web".into()));
        assert!(project.warnings.is_empty());
        let web = &project.services["web"];
        let cache = &project.services["cache"];
        assert_eq!(web.command, ["python", "-c", "print(\"a b\")"]);
        assert_eq!(shown(&web.environment), json!({ "MODE": "test" }));
        assert!(web.build.as_ref().unwrap().dockerfile.ends_with("My App/web/Dockerfile"));
        assert_eq!(web.depends_on["cache"].condition, Condition::ServiceHealthy);
        assert_eq!((&*cache.volumes[0].volume, &*cache.volumes[0].path), ("shop_data", "/data"));
        assert_eq!(cache.unnamed_volumes, ["/scratch"]);
        let check = cache.healthcheck.over(None).unwrap();
        assert_eq!((check.command.join(" "), check.interval_ms), ("redis-cli ping".into(), Some(90_000)));
    }
}

#[test]
fn variables_are_put_into_values() {
    let value =
        |text| service(&format!("environment: {{ V: '{text}' }}"), &[(".env", "SET=no\nFILED=filed")]);
    for (text, expected) in [
        ("$SET ${SET}x $FILED $$SET 5$", "set setx filed $SET 5$"),
        ("${EMPTY:-a} ${EMPTY-b}. ${UNSET-c} ${UNSET:-${SET}}", "a . c set"),
        ("${SET:+a} ${EMPTY:+b}. ${EMPTY+c} ${SET:-${UNSET:?unused}}", "a . c set"),
        ("${UNSET:-{a}} $COMPOSE_PROJECT_NAME", "{a} myapp"),
    ] {
        assert_eq!(value(text).unwrap().environment["V"], expected);
    }
    assert_refused(
        value("${EMPTY:?say which}"),
        "environment.V: the variable EMPTY needs a value: say which",
    );
    assert_refused(value("${SET"), "never closed");
    assert_refused(value("${SET/a/b}"), "write $$");
    let warnings = load("services: { a: { image: x$UNSET } }").unwrap().warnings;
    assert_eq!(warnings, ["the variable UNSET is not set, and counts as empty"]);
}

#[test]
fn scalars_stay_as_they_were_written() {
    let keys = "environment: { A: 1.10, B: no, C: 0o17, D: '', SET: , UNSET: }";
    let expected = json!({ "A": "1.10", "B": "no", "C": "0o17", "D": "", "SET": "set" });
    assert_eq!(shown(service(keys, &[]).unwrap().environment), expected);
}

#[test]
fn env_files_have_quotes_comments_and_variables() {
    let text = "\u{feff}# Remark.\r\n\r\nexport A = one # Remark.\r\nB='$A # kept'\r\nC=\"$A\\n\\$A \\\"two\r\nlines\"\r\n\
                D=a#b\r\nSET\r\nUNSET\r\nE=overridden";
    let keys = "env_file: [vars, { path: absent, required: false }], environment: [E=own]";
    let expected = json!({ "A": "one", "B": "$A # kept", "C": "one\n$A \"two\nlines", "D": "a#b", "SET": "set", "E": "own" });
    assert_eq!(shown(service(keys, &[("vars", text)]).unwrap().environment), expected);

    let error = service("env_file: vars", &[("vars", "A=1\nB=\"secret")]).unwrap_err();
    assert!(error.contains("vars: line 2") && !error.contains("secret"), "{error}");
    assert_refused(service("env_file: absent", &[]), "absent");
}

#[test]
fn ports_have_a_short_form_and_a_long_one() {
    let keys = "ports: [80, 2222:22, '[::1]:8000-8001:90-91/tcp', { target: 5, published: '5005' }]";
    let ports = service(keys, &[]).unwrap().ports.into_iter();
    let each =
        ports.map(|it| format!("{} {} {}", it.host_address.unwrap_or_default(), it.host_port, it.port));
    assert_eq!(each.collect::<Vec<_>>(), [" 0 80", " 2222 22", "::1 8000 90", "::1 8001 91", " 5005 5"]);
}

#[test]
fn an_override_file_merges_maps_adds_to_lists_and_replaces_commands() {
    let over = "services: { web: { command: [other], environment: [EXTRA=1], ports: ['9090:90'] } }";
    let files = [("docker-compose.yml", SHOP), ("docker-compose.override.yml", over)];
    let web = load_with(&files, Options::default()).unwrap().services.remove("web").unwrap();
    assert_eq!((web.command, web.ports.len()), (vec!["other".into()], 3));
    assert_eq!(shown(web.environment), json!({ "MODE": "test", "EXTRA": "1" }));
}

#[test]
fn an_override_file_can_remove_what_is_not_supported() {
    let keys = "ports: ['53:53/udp'], secrets: [x], volumes: ['./src:/src/', /anonymous]";
    let over = "services: { a: { ports: !override ['81:80'], secrets: !reset [], volumes: ['v:/src'] } }\nvolumes: { v: }";
    let a = service(keys, &[("compose.override.yaml", over)]).unwrap();
    assert_eq!(shown(a.ports), json!([{ "port": 80, "host_port": 81, "host_address": null }]));
    assert_eq!(shown(a.volumes), json!([{ "volume": "myapp_v", "path": "/src", "read_only": false }]));
}

#[test]
fn one_network_gives_aliases_and_limits_size_the_vm() {
    let keys = "networks: { only: { aliases: [b] } }, mem_limit: 1g, deploy: { resources: { limits: { cpus: 1.5 } } }";
    let a = service(keys, &[]).unwrap();
    assert_eq!((a.aliases.join(" "), a.memory_mib, a.cpus, a.vcpus), ("a b".into(), 1024, Some(1.5), 2));
}

#[test]
fn only_the_chosen_services_and_their_dependencies_are_read() {
    let text = format!("{SHOP}---\nservices: {{ tool: {{ image: x, profiles: [debug], read_only: true }} }}");
    let order = |options| load_with(&[("compose.yaml", &text)], options).map(|it| it.order.join(" "));
    assert_eq!(order(Options::default()).unwrap(), "cache web");
    assert_eq!(order(Options { services: vec!["web".into()], ..Options::default() }).unwrap(), "cache web");
    assert_eq!(order(Options { services: vec!["cache".into()], ..Options::default() }).unwrap(), "cache");
    assert_refused(order(Options { profiles: vec!["debug".into()], ..Options::default() }), "tool.read_only");
}

#[test]
fn what_is_not_supported_is_named() {
    for (keys, cause) in [
        ("read_only: true", "services.a.read_only: not supported"),
        ("imgae: x", "services.a.imgae: not supported"),
        ("build: { ssh: [default] }", "services.a.build.ssh: not supported"),
        ("volumes: ['./src:/src']", "volumes[0]: bind mounts"),
        ("volumes: ['data:/data']", "top-level volumes"),
        ("ports: ['53:53/udp']", "only tcp"),
        ("ports: ['8080:80', '8080:81']", "8080 already"),
        ("command: a && b", "no shell reads"),
        ("depends_on: [b]", "no service \"b\""),
        ("depends_on: [a]", "cycle: a -> a"),
        ("healthcheck: { interval: 5 }", "not a time"),
        ("image: y", "line 1: the key \"image\" appears twice"),
        ("ports: !other []", "!other"),
        ("networks: [front, back]", "networks: only one is supported"),
        ("deploy: { replicas: 2 }", "deploy.replicas: not supported"),
    ] {
        assert_refused(service(keys, &[]), cause);
    }
    let shared = "{ image: x, volumes: ['v:/v'] }";
    assert_refused(
        load(&format!("{{ services: {{ a: {shared}, b: {shared} }}, volumes: {{ v: }} }}")),
        "one writer",
    );
    let warnings = load("services: { a: { image: x, init: true } }").unwrap().warnings;
    assert_eq!(warnings, ["services.a.init: ignored"]);
}

#[test]
fn a_file_that_would_grow_without_end_is_refused() {
    let aliases = (1..60).map(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)).collect::<String>();
    assert_refused(load(&format!("x-0: &a0 x\n{aliases}")), "aliases expand");
    assert_refused(load(&format!("x-a: {}{}", "[".repeat(99), "]".repeat(99))), "nests more than");
    assert_refused(load(&format!("x-a: '{}'", "${A:-".repeat(99))), "nest more than");
    assert_refused(load(&"#".repeat(2 << 20)), "over the limit");
    assert_refused(service("", &[(".env", &format!("A=x\n{}", "A=$A$A\n".repeat(60)))]), "variables expand");
}

fn noise() -> impl Strategy<Value = String> {
    let words = [
        "\n", " ", ":", "-", "[", "]", "{", "}", ",", "'", "\"", "\\", "$", "${", "#", "=", "&a", "*a", "<<",
        "é", "0",
    ];
    vec(select(words.to_vec()), 0..6).prop_map(|words| words.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_gives_services_in_order_or_a_problem(at in 0..=SHOP.len(), noise in noise(), value in noise()) {
        let text = [&SHOP[..at], &noise, &SHOP[at..]].concat();
let env = format!("MODE={value}");
        match load_with(&[("compose.yaml", &text), (".env", &env)], Options::default()) {
            Err(error) => prop_assert!(!error.is_empty()),
            Ok(project) => for (index, name) in project.order.iter().enumerate() {
                let mut needed = project.services[name].depends_on.keys();
                prop_assert!(needed.all(|it| project.order[..index].contains(it)));
            },
        }
    }
}
