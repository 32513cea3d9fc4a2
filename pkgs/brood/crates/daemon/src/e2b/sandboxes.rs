//! Creating, describing and killing a sandbox.

use super::network::{self, Egress};
use super::{Others, envd, short_name, untagged};
use crate::api::extract::{Body, KeyHeader, Path};
use crate::api::{Answer, Shared, Who};
use crate::create::Created;
use crate::daemon::Daemon;
use crate::error::refuse;
use crate::keys::Caller;
use crate::label::Purpose;
use crate::previews::{Scope, Secret};
use anyhow::Result;
use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use brood_api::{CreateSandbox, Env, Mount, OnTimeout, Sandbox, SandboxState};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const DEFAULT_TIMEOUT_SECONDS: u64 = 300;
/// The protocol has no way to say that a sandbox has no timeout.
const NEVER: &str = "9999-01-01T00:00:00Z";

/// The protocol's 0 ends a sandbox at once.
pub fn timeout_ms(seconds: Option<u64>) -> u64 {
    seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).saturating_mul(1000).max(1)
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct New {
    #[serde(rename = "templateID")]
    template: String,
    timeout: Option<u64>,
    cpu_count: Option<u8>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_resume: Option<Switch>,
    /// Every sandbox has an access token, and the SDKs use one if they get it.
    secure: Option<bool>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<NewNetwork>,
    metadata: Option<Env>,
    env_vars: Option<Env>,
    volume_mounts: Option<Vec<VolumeMount>>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Serialize, Deserialize)]
struct Switch {
    enabled: bool,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewNetwork {
    allow_public_traffic: Option<bool>,
    #[serde(flatten)]
    egress: Egress,
    #[serde(flatten)]
    others: Others,
}

#[derive(Serialize, Deserialize)]
struct VolumeMount {
    name: String,
    path: String,
}

pub async fn create(
    daemon: Shared,
    caller: Who,
    headers: HeaderMap,
    Body(new, arrival): Body<New>,
) -> Answer<(StatusCode, Json<Value>)> {
    let key = KeyHeader::read(&caller, &headers, &new)?;
    let NewNetwork { allow_public_traffic, egress, others } = new.network.unwrap_or_default();
    new.others.check(&[("autoPauseMemory", json!(true))])?;
    others.check(&[("exposeLocalhostPorts", json!(true))])?;
    let may_be_public = daemon.launcher.settings.now().config.e2b_public_traffic;
    if allow_public_traffic == Some(true) && !may_be_public {
        refuse!(
            Forbidden,
            "this host allows no public traffic; send the sandbox's traffic access token instead"
        );
    }
    let mount = |VolumeMount { name, path }| Mount { volume: name, path, read_only: false };
    let request = CreateSandbox {
        template: untagged(&new.template)?.into(),
        env: new.env_vars.unwrap_or_default(),
        timeout_ms: Some(timeout_ms(new.timeout)),
        metadata: new.metadata.unwrap_or_default(),
        vcpus: new.cpu_count,
        memory_mib: new.memory_mb,
        volumes: new.volume_mounts.into_iter().flatten().map(mount).collect(),
        on_timeout: if new.auto_pause == Some(true) { OnTimeout::Pause } else { OnTimeout::End },
        wake: new.auto_resume.is_some_and(|it| it.enabled),
        ..CreateSandbox::default()
    };
    crate::fleet::check_create(&daemon, &caller, &headers, &request, key.as_ref())?;
    let mut order = daemon.order(&caller, request, Purpose::Kept, key, arrival).await?;
    if !egress.is_empty() || new.allow_internet_access == Some(false) {
        let granted = &order.template.spec.network;
        let wanted = egress.policy(new.allow_internet_access, granted)?;
        crate::network::check(&wanted, granted, caller.is_admin())?;
        order.request.network = Some(wanted);
    }
    order.is_public = allow_public_traffic.unwrap_or(may_be_public);
    let (Created::New(sandbox, _) | Created::Before(sandbox)) = daemon.create(order).await?;
    Ok((StatusCode::CREATED, Json(connection(&daemon, &caller, &sandbox).await?)))
}

pub async fn inspect(daemon: Shared, caller: Who, Path(id): Path<String>) -> Answer<Json<Value>> {
    Ok(Json(connection(&daemon, &caller, &daemon.sandboxes.get(&id)?).await?))
}

pub async fn kill(daemon: Shared, Path(id): Path<String>) -> Answer<StatusCode> {
    tokio::spawn(async move { daemon.sandboxes.remove(&id).await }).await??;
    Ok(StatusCode::NO_CONTENT)
}

/// As a listing has it.
pub fn describe(daemon: &Daemon, caller: &Caller, sandbox: &Sandbox) -> Value {
    let mount = |it: &Mount| json!({"name": short_name(caller, &it.volume), "path": it.path});
    let template = short_name(caller, &sandbox.template);
    json!({
        "sandboxID": sandbox.id,
        "clientID": daemon.host_id,
        "templateID": template,
        "alias": template,
        "state": if sandbox.state == SandboxState::Paused { "paused" } else { "running" },
        "startedAt": sandbox.created_at,
        "endAt": sandbox.expires_at.as_deref().or(sandbox.paused_at.as_deref()).unwrap_or(NEVER),
        "cpuCount": sandbox.vcpus,
        "memoryMB": sandbox.memory_mib,
        "diskSizeMB": sandbox.disk_mib,
        "envdVersion": envd::VERSION,
        "metadata": sandbox.metadata,
        "volumeMounts": sandbox.volumes.iter().map(mount).collect::<Vec<_>>(),
        // A paused sandbox stays until it is killed.
        "pausedRetentionSeconds": null,
        "expiresAt": null,
    })
}

/// The same, with its settings and all that it takes to reach it.
pub async fn connection(daemon: &Daemon, caller: &Caller, sandbox: &Sandbox) -> Result<Value> {
    let (id, config) = (&sandbox.id, &daemon.launcher.settings.now().config);
    let is_public = daemon.sandboxes.is_public(id) && config.e2b_public_traffic;
    let (mut all, secret) = (describe(daemon, caller, sandbox), Secret::of(daemon, id).await?);
    all["domain"] = json!(config.preview_url.split_once("://").map(|(_, domain)| domain));
    all["envdAccessToken"] = json!(secret.token(Scope::Envd, id));
    all["trafficAccessToken"] = json!((!is_public).then(|| secret.token(Scope::Traffic, id)));
    all["allowInternetAccess"] = json!(sandbox.network.enabled);
    all["network"] = json!(network::describe(&sandbox.network));
    all["network"]["allowPublicTraffic"] = json!(is_public);
    let on_timeout = if sandbox.on_timeout == OnTimeout::Pause { "pause" } else { "kill" };
    all["lifecycle"] = json!({"onTimeout": on_timeout, "autoResume": sandbox.wake});
    Ok(all)
}
