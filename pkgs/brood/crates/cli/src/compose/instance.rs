//! A service's sandbox. Its metadata has all that is needed later, so that only `up` reads the file.

use crate::client::{Client, code_of, segment};
use crate::command;
use anyhow::{Context, Result, ensure};
use brood_api::{ApiKey, CommandInfo, Env, ErrorCode, Exit, Healthcheck, Sandbox, SandboxState};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;

const PROJECT: &str = "compose.project";
const SERVICE: &str = "compose.service";
/// The number is the version of its format.
const SETTINGS: &str = "compose.settings.1";
/// Of the request that made it, less its unnamed volumes, so that every release finds the same services up to date.
pub const HASH: &str = "compose.hash";
/// The paths of its unnamed volumes, in JSON. Without this entry, their files are on the sandbox's own disk.
pub const UNNAMED: &str = "compose.unnamed";
const POLL: Duration = Duration::from_millis(200);

#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub healthcheck: Option<Healthcheck>,
    pub stop_signal: i32,
    pub grace_ms: u64,
    pub depends_on: Vec<String>,
    /// Those that `down -v` deletes.
    pub volumes: Vec<String>,
}

impl Settings {
    pub fn metadata(&self, project: &str, service: &str) -> Result<Env> {
        let entries = [(PROJECT, project), (SERVICE, service), (SETTINGS, &serde_json::to_string(self)?)];
        Ok(entries.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

#[derive(Clone)]
pub struct Instance {
    pub service: String,
    pub sandbox: Sandbox,
    pub settings: Settings,
}

pub enum State {
    Running(CommandInfo),
    /// The sandbox runs on, and keeps the output.
    Exited(CommandInfo, Exit),
    Paused,
    /// The sandbox has ended, or never got its command.
    Dead(String),
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Running(_) => write!(f, "is running"),
            Self::Exited(_, Exit { code, message: None, .. }) => write!(f, "exited with {code}"),
            Self::Exited(_, Exit { code, message: Some(why), .. }) => write!(f, "exited with {code}: {why}"),
            Self::Paused => write!(f, "is paused"),
            Self::Dead(why) => write!(f, "is dead: {why}"),
        }
    }
}

/// By service, and including those that have ended.
pub async fn all(client: &Client, project: &str) -> Result<Vec<Instance>> {
    let path = format!("/v1/sandboxes?all=true&metadata={}", segment(&format!("{PROJECT}={project}")));
    let mut sandboxes: Vec<Sandbox> = client.get(&path).await?;
    // A fork inherits the metadata, but is not the service.
    sandboxes.retain(|it| it.parent.is_none());
    // An admin also sees other keys' sandboxes, whose projects are theirs whatever they are called.
    if sandboxes.iter().any(|it| it.owner.is_some())
        && let Some(keys) = keys_if_admin(client).await?
    {
        let admins: Vec<_> = keys.into_iter().filter(|key| key.admin).map(|key| key.name).collect();
        sandboxes.retain(|it| it.owner.as_ref().is_none_or(|owner| admins.contains(owner)));
    }
    let mut instances = sandboxes.into_iter().map(Instance::new).collect::<Result<Vec<_>>>()?;
    instances.sort_by_key(|it| (it.service.clone(), !it.sandbox.state.is_alive()));
    Ok(instances)
}

pub async fn keys_if_admin(client: &Client) -> Result<Option<Vec<ApiKey>>> {
    match client.get("/v1/keys").await {
        Err(error) if code_of(&error) == Some(ErrorCode::Forbidden) => Ok(None),
        keys => keys.map(Some),
    }
}

/// All of them, if no service is named.
pub async fn named(client: &Client, project: &str, services: &[String]) -> Result<Vec<Instance>> {
    let mut instances = all(client, project).await?;
    for service in services {
        ensure!(
            instances.iter().any(|it| it.service == *service),
            "the project {project} has no service {service:?} that is up; see `brood compose ps`"
        );
    }
    instances.retain(|it| services.is_empty() || services.contains(&it.service));
    Ok(instances)
}

impl Instance {
    pub fn new(sandbox: Sandbox) -> Result<Self> {
        let entry = |name| sandbox.metadata.get(name);
        let settings = entry(SETTINGS).and_then(|text| serde_json::from_str(text).ok());
        let (service, settings) = entry(SERVICE).cloned().zip(settings).with_context(|| {
            format!(
                "the sandbox {} has the project's name, but is no service; remove it with `brood rm`",
                sandbox.id
            )
        })?;
        Ok(Self { service, sandbox, settings })
    }

    pub async fn state(&self, client: &Client) -> Result<State> {
        if !self.sandbox.state.is_alive() {
            return Ok(State::Dead(self.sandbox.end_reason.clone().unwrap_or_default()));
        }
        // The service's command is the sandbox's first.
        match command::list(client, &self.sandbox.id)
            .await
            .map(|all| all.into_iter().find(|it| it.background))
        {
            Ok(Some(command)) => Ok(match command.exit.clone() {
                Some(exit) => State::Exited(command, exit),
                None => State::Running(command),
            }),
            Ok(None) => Ok(State::Dead("it has no command".into())),
            Err(error) => match code_of(&error) {
                Some(ErrorCode::Paused) => Ok(State::Paused),
                Some(ErrorCode::GuestFailed | ErrorCode::NotFound) => Ok(State::Dead(error.to_string())),
                _ => Err(error),
            },
        }
    }

    pub fn project(&self) -> &str {
        self.sandbox.metadata.get(PROJECT).map_or("", String::as_str)
    }

    pub fn unnamed_paths(&self) -> Option<&String> {
        self.sandbox.metadata.get(UNNAMED)
    }

    pub fn is_paused(&self) -> bool {
        self.sandbox.state == SandboxState::Paused
    }

    /// It asks again and again, since following the output would hold the command to our pace.
    pub async fn end(&self, client: &Client) -> Result<State> {
        loop {
            match self.state(client).await? {
                State::Running(_) => tokio::time::sleep(POLL).await,
                state => return Ok(state),
            }
        }
    }
}

#[test]
fn the_released_metadata_is_still_read_and_written() {
    let settings = concat!(
        r#"{"user":"app","workdir":"/srv","healthcheck":{"command":["true"],"interval_ms":1000,"timeout_ms":null,"#,
        r#""start_period_ms":null,"start_interval_ms":null,"retries":3},"stop_signal":15,"grace_ms":10000,"#,
        r#""depends_on":["db"],"volumes":["shop-data"]}"#,
    );
    let released =
        [("compose.project", "shop"), ("compose.service", "web"), ("compose.settings.1", settings)];
    let released: Env = released.into_iter().map(|(name, value)| (name.into(), value.into())).collect();

    let read: Settings = serde_json::from_str(settings).unwrap();
    assert_eq!(read.metadata("shop", "web").unwrap(), released);
}
