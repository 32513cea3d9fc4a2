//! An image's name in a registry, as Docker reads it.

use std::fmt;
use std::str::FromStr;

/// Where a name with no registry is looked for.
pub const DOCKER_HUB: &str = "docker.io";
const MAX_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq)]
pub struct Name {
    /// `HOST[:PORT]`, in lower case.
    pub registry: String,
    pub repository: String,
    /// `latest` if the name has neither a tag nor a digest.
    pub tag: Option<String>,
    /// `sha256:HEX`. With one, the tag is only a remark.
    pub digest: Option<String>,
}

pub fn is_digest(text: &str) -> bool {
    let is_hex = |hex: &str| hex.len() == 64 && hex.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
    text.strip_prefix("sha256:").is_some_and(is_hex)
}

/// Checks `HOST[:PORT]`, and gives it the one spelling that a [`Name`] has.
pub fn registry(text: &str) -> Result<String, String> {
    let (host, port) = text.rsplit_once(':').filter(|_| !text.ends_with(']')).unwrap_or((text, "443"));
    let is_label = |it: &str| {
        let is_plain = it.bytes().all(|c| c.is_ascii_alphanumeric() || c == b'-');
        is_plain && !it.is_empty() && it.trim_matches('-') == it
    };
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => host.len() <= MAX_BYTES && host.split('.').all(is_label),
    };
    if !is_host || port.starts_with('+') || !port.parse::<u16>().is_ok_and(|port| port > 0) {
        return Err(format!("{text:?} is not a registry's HOST[:PORT]"));
    }
    let text = text.to_ascii_lowercase();
    Ok(if ["index.docker.io", "registry-1.docker.io"].contains(&&*text) { DOCKER_HUB.into() } else { text })
}

/// Letters and digits, with `.`, `_`, `__` or dashes between them.
fn is_component(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |it: &str| [".", "_", "__"].contains(&it) || it.bytes().all(|c| c == b'-');
    text.starts_with(plain) && text.ends_with(plain) && text.split(plain).all(is_separator)
}

fn is_tag(text: &str) -> bool {
    let word = |c: char| c.is_ascii_alphanumeric() || c == '_';
    text.len() <= 128 && text.starts_with(word) && text.chars().all(|c| word(c) || ".-".contains(c))
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let refuse = |why: &str| Err(format!("{text:?} is not the name of an image: {why}"));
        let rest = text.strip_prefix("docker://").unwrap_or(text);
        let (rest, digest) = rest.split_once('@').map_or((rest, None), |(rest, digest)| (rest, Some(digest)));
        let tagged = rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
        let (rest, tag) = tagged.map_or((rest, None), |(rest, tag)| (rest, Some(tag)));
        let is_registry = |first: &str| {
            first == "localhost" || first.contains(|c: char| ".:".contains(c) || c.is_ascii_uppercase())
        };
        let (host, path) =
            rest.split_once('/').filter(|(first, _)| is_registry(first)).unwrap_or((DOCKER_HUB, rest));
        let Ok(registry) = registry(host) else {
            return refuse(
                "it starts with no HOST[:PORT]; a path needs oci:, oci-archive: or docker-archive: before it",
            );
        };
        if rest.len() > MAX_BYTES || !path.split('/').all(is_component) {
            return refuse(
                "its repository is not up to 255 of a-z and 0-9, with '/', '.', '_' or '-' between them",
            );
        }
        if !tag.is_none_or(is_tag) {
            return refuse("its tag is not 1 to 128 letters, digits, '_', '.' and '-'");
        }
        if !digest.is_none_or(is_digest) {
            return refuse("its digest is not sha256: and 64 lower-case hex digits");
        }
        let official = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let tag = tag.or(digest.is_none().then_some("latest")).map(String::from);
        Ok(Self { registry, repository: format!("{official}{path}"), tag, digest: digest.map(String::from) })
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

#[test]
fn names_are_completed_as_docker_completes_them() {
    let digest = format!("sha256:{}", "0".repeat(64));
    for (short, full) in [
        ("python", "docker.io/library/python:latest"),
        ("docker://index.docker.io/python:3.12", "docker.io/library/python:3.12"),
        ("a-b/c__d", "docker.io/a-b/c__d:latest"),
        ("localhost/a", "localhost/a:latest"),
        ("R.test:5000/a/b:V1", "r.test:5000/a/b:V1"),
        ("[::1]:5000/a", "[::1]:5000/a:latest"),
        (&format!("r.test/a@{digest}"), &format!("r.test/a@{digest}")),
    ] {
        assert_eq!(short.parse::<Name>().unwrap().to_string(), full);
    }
    for text in [
        "",
        "A",
        "a:",
        "a/",
        "./a",
        "/a",
        "a/../b",
        "a..b",
        "a?b",
        "a:b:c",
        "r.test:0/a",
        "a@sha256:0",
        "a:-",
    ] {
        assert!(text.parse::<Name>().is_err(), "{text}");
    }
}
