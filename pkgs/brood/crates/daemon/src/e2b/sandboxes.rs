//! Creating, describing and killing a sandbox.

use super::messages::network::NetworkDetails;
use super::messages::sandboxes::{
    Lifecycle, NewSandbox, RunState, SandboxDetails, SandboxSummary, TimeoutAction, VolumeMount,
};
use super::names::{short_name, template_id, without_default_tag};
use super::{envd, network};
use crate::http::extract::{Body, KeyHeader, Path};
use crate::http::{Answer, SharedCore, Who, gateway};
use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use brood_api::{CreateSandbox, Mount, OnTimeout, Sandbox, SandboxState};
use brood_core::host::keys::Caller;
use brood_core::host::policy;
use brood_core::host::tokens::Scope;
use brood_core::sandbox::create::{self, Created};
use brood_core::state::ingress::Ingress;
use brood_core::state::record::{Purpose, Retention};
use brood_core::{Core, Error, Result, refuse};

const DEFAULT_TIMEOUT_SECONDS: u64 = 300;
/// The protocol has no way to say that a sandbox has no timeout.
const NEVER: &str = "9999-01-01T00:00:00Z";

/// Converts the protocol's timeout to ours. Its 0 ends a sandbox at once, so that becomes our shortest timeout.
pub fn timeout_ms(seconds: Option<u64>) -> u64 {
    seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).saturating_mul(1000).max(1)
}

pub async fn create(
    core: SharedCore,
    caller: Who,
    headers: HeaderMap,
    Body(new, arrival): Body<NewSandbox>,
) -> Answer<(StatusCode, Json<SandboxDetails>)> {
    let idempotency_key = KeyHeader::read(&caller, &headers, &new)?;
    let new_network = new.network.unwrap_or_default();
    new.unknown.check()?;
    new_network.unknown.check_allowing(&[("exposeLocalhostPorts", true.into())])?;
    let may_be_public = core.host.settings.now().config.e2b_public_traffic;
    if new_network.allow_public_traffic == Some(true) && !may_be_public {
        refuse!(
            Forbidden,
            "this host allows no public traffic; send the sandbox's traffic access token instead"
        );
    }
    let ingress = Ingress {
        host_mask: new_network.mask_request_host.filter(|mask| !mask.is_empty()),
        https_ports: new_network.https_ports.unwrap_or_default(),
    };
    ingress.check().map_err(Error::bad_request)?;
    let mount = |VolumeMount { name, path }| Mount { volume: name, path, read_only: false };
    let pauses = new.auto_pause == Some(true);
    let request = CreateSandbox {
        template: without_default_tag(&new.template).into(),
        env: new.env_vars.unwrap_or_default(),
        timeout_ms: Some(timeout_ms(new.timeout_seconds)),
        metadata: new.metadata.unwrap_or_default(),
        vcpus: new.cpu_count,
        memory_mib: new.memory_mb,
        volumes: new.volume_mounts.into_iter().flatten().map(mount).collect(),
        on_timeout: if pauses { OnTimeout::Pause } else { OnTimeout::End },
        pause_disk_only: pauses && new.auto_pause_memory == Some(false),
        wake: new.auto_resume.is_some_and(|it| it.enabled),
        ..CreateSandbox::default()
    };
    gateway::check_create(&core, &caller, &headers, &request, idempotency_key.as_ref())?;
    let mut order =
        create::order(&core.sandboxes, &caller, request, Purpose::Kept, idempotency_key, arrival).await?;
    if !new_network.egress.is_empty() || new.allow_internet_access == Some(false) {
        let granted = &order.template.spec.network;
        let wanted = network::translate(new_network.egress, new.allow_internet_access, granted)?;
        policy::check(&wanted, granted, caller.is_admin())?;
        order.request.network = Some(wanted);
    }
    order.is_public = new_network.allow_public_traffic.unwrap_or(may_be_public);
    order.ingress = Some(ingress);
    order.retention = new.paused_retention_seconds.map(Retention::new).transpose()?;
    let (Created::New(sandbox, _) | Created::Before(sandbox)) =
        create::create(&core.sandboxes, order).await?;
    Ok((StatusCode::CREATED, Json(details(&core, &caller, &sandbox.describe()).await?)))
}

pub async fn inspect(core: SharedCore, caller: Who, Path(id): Path<String>) -> Answer<Json<SandboxDetails>> {
    let sandbox = core.sandbox(&id)?.describe();
    Ok(Json(details(&core, &caller, &sandbox).await?))
}

pub async fn kill(core: SharedCore, Path(id): Path<String>) -> Answer<StatusCode> {
    core.sandbox(&id)?.remove().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Describes a sandbox for a listing, which carries no tokens.
pub fn summary(core: &Core, caller: &Caller, sandbox: &Sandbox) -> SandboxSummary {
    let describe_mount = |mount: &Mount| VolumeMount {
        name: short_name(caller, &mount.volume).into(),
        path: mount.path.clone(),
    };
    let template = template_id(caller, &sandbox.template);
    let end_at = sandbox.expires_at.as_deref().or(sandbox.paused_at.as_deref()).unwrap_or(NEVER);
    SandboxSummary {
        id: sandbox.id.clone(),
        host_id: core.host.id.clone(),
        template: template.clone(),
        alias: template,
        state: if sandbox.state == SandboxState::Paused { RunState::Paused } else { RunState::Running },
        started_at: sandbox.created_at.clone(),
        end_at: end_at.into(),
        cpu_count: sandbox.vcpus,
        memory_mb: sandbox.memory_mib,
        disk_size_mb: sandbox.disk_mib,
        envd_version: envd::VERSION,
        metadata: sandbox.metadata.clone(),
        volume_mounts: sandbox.volumes.iter().map(describe_mount).collect(),
        paused_retention_seconds: sandbox.retention_seconds,
        expires_at: sandbox.kept_until.clone(),
    }
}

/// Describes a sandbox with its settings and all that a client needs to reach it.
pub async fn details(core: &Core, caller: &Caller, sandbox: &Sandbox) -> Result<SandboxDetails> {
    let id = &sandbox.id;
    let config = &core.host.settings.now().config;
    let profile = core.sandbox(id).ok().map(|sandbox| sandbox.profile());
    let is_public = profile.as_ref().is_some_and(|profile| profile.is_public) && config.e2b_public_traffic;
    let ingress = profile.and_then(|profile| profile.ingress.clone()).unwrap_or_default();
    let signer = core.signer_for(id).await?;
    let on_timeout = match sandbox.on_timeout {
        OnTimeout::End => TimeoutAction::Kill,
        OnTimeout::Pause => TimeoutAction::Pause,
    };
    Ok(SandboxDetails {
        summary: summary(core, caller, sandbox),
        domain: config.preview_url.split_once("://").map(|(_, domain)| domain.into()),
        envd_access_token: signer.token(Scope::Envd, id),
        traffic_access_token: signer.token(Scope::Traffic, id),
        allow_internet_access: sandbox.network.enabled,
        network: NetworkDetails {
            allow_public_traffic: is_public,
            mask_request_host: ingress.host_mask,
            https_ports: ingress.https_ports,
            egress: network::describe(&sandbox.network),
        },
        lifecycle: Lifecycle { on_timeout, auto_resume: sandbox.wake },
    })
}
