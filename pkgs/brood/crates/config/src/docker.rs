//! Credentials from Docker's `config.json` and the helpers that it names.

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use brood_api::Credential;
use brood_api::name::{self, DOCKER_HUB};
use serde::{Deserialize, de::DeserializeOwned};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

const MAX_BYTES: usize = 1 << 20;
const HELPER_TIME: Duration = Duration::from_secs(30);
/// What `docker login` files Docker Hub under.
const HUB_KEY: &str = "https://index.docker.io/v1/";

type ByRegistry<T> = Option<BTreeMap<String, Option<T>>>;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Settings {
    cred_helpers: ByRegistry<String>,
    creds_store: Option<String>,
    auths: ByRegistry<Login>,
}

#[derive(Deserialize)]
struct Login {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    username: Option<String>,
    secret: Option<String>,
}

/// `registry` is spelt as in a [`name::Name`]. This blocks while a helper runs.
pub fn credential(file: &Path, registry: &str) -> Result<Option<Credential>> {
    look_up(file, registry)
        .with_context(|| format!("cannot get the credential for {registry} from {}", file.display()))
}

fn look_up(file: &Path, registry: &str) -> Result<Option<Credential>> {
    let Settings { cred_helpers, creds_store, auths } = load(file)?;
    // As in Docker, a helper has the last word, and an empty name means the file itself.
    let helper = entries(cred_helpers, registry).next().or(creds_store).filter(|name| !name.is_empty());
    if let Some(helper) = helper {
        return ask(&helper, server(registry));
    }
    entries(auths, registry).find_map(|login| login.credential().transpose()).transpose()
}

fn load(file: &Path) -> Result<Settings> {
    let bytes = match File::open(file) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Vec::new(),
        opened => read_bounded(opened?)?,
    };
    let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    if text.trim_ascii().is_empty() {
        return Ok(Settings::default());
    }
    Ok(parse::<Option<Settings>>(text)?.unwrap_or_default())
}

fn read_bounded(source: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "it is over the limit of {MAX_BYTES} bytes");
    Ok(bytes)
}

/// serde's own messages quote values, which may be secrets.
fn parse<T: DeserializeOwned>(text: &[u8]) -> Result<T> {
    serde_json::from_slice(text).map_err(|error| {
        let why = if error.is_data() { "a value is not as Docker writes it" } else { "it is not valid JSON" };
        anyhow!("line {}, column {}: {why}", error.line(), error.column())
    })
}

fn server(registry: &str) -> &str {
    if registry == DOCKER_HUB { HUB_KEY } else { registry }
}

/// Those whose key is the registry or a URL on it, with Docker's own spelling first.
fn entries<T>(all: ByRegistry<T>, registry: &str) -> impl Iterator<Item = T> {
    let mut all = all.unwrap_or_default();
    let exact = all.remove(server(registry)).flatten();
    let is_ours = move |key: &str| {
        let rest = key.strip_prefix("https://").or(key.strip_prefix("http://")).unwrap_or(key);
        name::registry(rest.split_once('/').map_or(rest, |(host, _)| host)).is_ok_and(|host| host == registry)
    };
    exact.into_iter().chain(all.into_iter().filter_map(move |(key, entry)| entry.filter(|_| is_ours(&key))))
}

impl Login {
    fn credential(self) -> Result<Option<Credential>> {
        let (username, password) = match self.auth.filter(|auth| !auth.is_empty()) {
            Some(auth) => decode(&auth).context("its `auth` is not USER:PASSWORD in base64")?,
            None => (self.username.unwrap_or_default(), self.password.unwrap_or_default()),
        };
        let identity_token = self.identitytoken.filter(|token| !token.is_empty());
        Ok(unless_empty(Credential { username, password, identity_token }))
    }
}

fn decode(auth: &str) -> Option<(String, String)> {
    // The `base64` program wraps long lines.
    let auth: String = auth.split_ascii_whitespace().collect();
    let text = String::from_utf8(BASE64_STANDARD_NO_PAD.decode(auth.trim_end_matches('=')).ok()?).ok()?;
    text.split_once(':').map(|(username, password)| (username.into(), password.into()))
}

fn unless_empty(credential: Credential) -> Option<Credential> {
    (credential != Credential::default()).then_some(credential)
}

/// Nothing that the helper prints goes into an error.
fn ask(helper: &str, server: &str) -> Result<Option<Credential>> {
    let is_plain = helper.bytes().all(|c| c.is_ascii_alphanumeric() || b"_.-".contains(&c));
    ensure!(is_plain, "the name of its helper is not a plain word");
    let program = format!("docker-credential-{helper}");
    let mut child = (Command::new(&program).arg("get"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .with_context(|| format!("cannot run {program}"))?;
    let outcome = converse(&mut child, server);
    if outcome.is_err() {
        let _ = child.kill().and_then(|()| child.wait());
    }
    let unreadable = || format!("cannot read the answer of {program}");
    let (status, output) = outcome.with_context(unreadable)?;
    if !status.success() {
        let is_unknown = String::from_utf8_lossy(&output).contains("credentials not found");
        ensure!(is_unknown, "{program} failed with {status}");
        return Ok(None);
    }
    let Answer { username, secret } = parse(&output).with_context(unreadable)?;
    Ok(unless_empty(match username.unwrap_or_default() {
        username if username == "<token>" => Credential { identity_token: secret, ..Credential::default() },
        username => Credential { username, password: secret.unwrap_or_default(), identity_token: None },
    }))
}

fn converse(child: &mut Child, server: &str) -> Result<(ExitStatus, Vec<u8>)> {
    let deadline = Instant::now() + HELPER_TIME;
    let (mut input, output) = child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
    // A helper may answer without reading. A name fits in the pipe, so this does not block.
    let _: io::Result<()> = input.write_all(server.as_bytes());
    drop(input);
    let (sender, answer) = mpsc::channel();
    std::thread::Builder::new().spawn(move || sender.send(read_bounded(output)))?;
    if let Ok(output) = answer.recv_timeout(HELPER_TIME) {
        let output = output?;
        while Instant::now() < deadline {
            if let Some(status) = child.try_wait()? {
                return Ok((status, output));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }
    bail!("it took more than {} s", HELPER_TIME.as_secs())
}
