//! Credentials from Docker's `config.json`.

use anyhow::Result;
use brood_api::Credential;
use brood_config::docker::credential;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

fn read(text: &str, registry: &str) -> Result<Option<Credential>> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("config.json");
    fs::write(&file, text)?;
    credential(&file, registry)
}

fn login(username: &str, password: &str) -> Option<Credential> {
    Some(Credential { username: username.into(), password: password.into(), identity_token: None })
}

fn token(token: &str) -> Option<Credential> {
    Some(Credential { identity_token: Some(token.into()), ..Credential::default() })
}

#[test]
fn a_login_is_found_under_any_spelling_of_its_registry_and_no_other() {
    let text = r#"{"credsStore": null, "credHelpers": null, "auths": {
        "https://index.docker.io/v1/": {"auth": "YTpiOmM="},
        "r.test": {}, "https://R.test/v2/": {"auth": null, "username": "d", "password": "e"},
        "r.test:5000": {"identitytoken": "f"}, "null.test": null}}"#;
    for text in [text.into(), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))] {
        assert_eq!(read(&text, "docker.io").unwrap(), login("a", "b:c"));
        assert_eq!(read(&text, "r.test").unwrap(), login("d", "e"));
        assert_eq!(read(&text, "r.test:5000").unwrap(), token("f"));
        for other in ["null.test", "r.test:1", "a.r.test", "test"] {
            assert_eq!(read(&text, other).unwrap(), None, "{other}");
        }
    }
}

#[test]
fn a_missing_or_empty_file_has_none() {
    assert_eq!(credential(&tempfile::tempdir().unwrap().path().join("none"), "r.test").unwrap(), None);
    for text in ["", "\u{feff}\r\n", "{}", "null"] {
        assert_eq!(read(text, "r.test").unwrap(), None);
    }
}

#[test]
fn an_error_names_the_file_and_no_secret() {
    for (text, cause) in [
        (r#"{"auths": {"r.test": "hunter2"}}"#, "not as Docker writes it"),
        (r#"{"auths": {"r.test": {"auth": "hunter2"}}}"#, "base64"),
        (r#"{"auths": hunter2"#, "not valid JSON"),
        (r#"{"credsStore": "../hunter2"}"#, "plain word"),
        (r#"{"credsStore": "brood-test-missing"}"#, "cannot run"),
        (&" ".repeat((1 << 20) + 1), "over the limit"),
    ] {
        let error = format!("{:#}", read(text, "r.test").unwrap_err());
        assert!(
            error.contains("config.json") && error.contains(cause) && !error.contains("hunter2"),
            "{error}"
        );
    }
}

const HELPER: &str = r#"#!/bin/sh
read -r server
case $server in
https://index.docker.io/v1/) echo '{"Username": "a", "Secret": "b"}' ;;
token.test) echo '{"Username": "<token>", "Secret": "c"}' ;;
broken.test) echo hunter2; exit 1 ;;
endless.test) while echo hunter2hunter2hunter2hunter2; do :; done ;;
*) echo credentials not found in native keychain; exit 1 ;;
esac
"#;

#[test]
fn helpers_come_before_the_file() {
    // The test runs itself again, since no thread may safely change PATH.
    if std::env::var_os("BROOD_TEST_HELPER").is_none() {
        let folder = tempfile::tempdir().unwrap();
        let helper = folder.path().join("docker-credential-mock");
        fs::write(&helper, HELPER).unwrap();
        fs::set_permissions(&helper, fs::Permissions::from_mode(0o755)).unwrap();
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.arg("helpers_come_before_the_file").env("PATH", folder.path()).env("BROOD_TEST_HELPER", "1");
        let output = again.output().unwrap();
        return assert!(output.status.success(), "{output:?}");
    }
    let store = r#"{"credsStore": "mock", "auths": {"docker.io": {"username": "x"}}}"#;
    assert_eq!(read(store, "docker.io").unwrap(), login("a", "b"));
    assert_eq!(read(store, "r.test").unwrap(), None);
    let own = r#"{"credsStore": "missing", "credHelpers": {"token.test": "mock"}}"#;
    assert_eq!(read(own, "token.test").unwrap(), token("c"));
    for (registry, cause) in [("broken.test", "failed with"), ("endless.test", "over the limit")] {
        let error = format!("{:#}", read(store, registry).unwrap_err());
        assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
    }
}
