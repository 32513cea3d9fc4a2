//! How the file that `include` names adds to the main one.

use brood_config::Config;

fn load(main: &str, included: Option<&str>) -> anyhow::Result<Config> {
    let folder = tempfile::tempdir()?;
    let main_path = folder.path().join("main.toml");
    let included_path = folder.path().join("included.toml");
    std::fs::write(&main_path, format!("include = {included_path:?}\n{main}"))?;
    if let Some(text) = included {
        std::fs::write(included_path, text)?;
    }
    Config::load(&main_path)
}

fn key(name: &str, digit: &str) -> String {
    format!("keys.{name}.sha256 = '{}'\n", digit.repeat(64))
}

#[test]
fn it_replaces_only_what_it_sets_and_may_be_missing() {
    let main = "preview_url = 'https://main.test'\ntls_certificate = 'a'\ntls_key = 'b'";
    for included in [None, Some("")] {
        let config = load(main, included).unwrap();
        assert_eq!(config.preview_url, "https://main.test");
        assert_eq!(config.tls_key, Some("b".into()));
    }
    let included = "preview_url = 'https://other.test'\ntls_certificate = '/c'\ntls_key = '/d'";
    let config = load(main, Some(included)).unwrap();
    assert_eq!(config.preview_url, "https://other.test");
    assert_eq!(config.tls_key, Some("/d".into()));
}

#[test]
fn the_main_files_keys_win_by_name_and_by_hash() {
    let main = key("rotated", "1") + &key("renamed", "2");
    let included = key("rotated", "3") + &key("old-name", "2") + &key("other", "4");
    let config = load(&main, Some(&included)).unwrap();
    let keys: Vec<_> = config.keys.iter().map(|(name, key)| (name.as_str(), &key.sha256[..1])).collect();
    assert_eq!(keys, [("other", "4"), ("renamed", "2"), ("rotated", "1")]);
}

#[test]
fn a_mistake_is_named_with_its_file_and_line() {
    let error = load("", Some("\nkernel = '/k'")).unwrap_err().to_string();
    assert!(error.contains("included.toml, line 2: unknown field"), "{error}");
}
