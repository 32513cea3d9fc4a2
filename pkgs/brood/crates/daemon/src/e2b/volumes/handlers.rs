//! Making, describing and removing volumes. A volume's name serves as its id too.

use super::messages::{NewVolume, VolumeDetails, VolumeSummary};
use super::tokens;
use crate::e2b::names::short_name;
use crate::http::extract::{Body, Path};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::http::{HeaderMap, StatusCode, header::HOST};
use brood_api::CreateVolume;
use brood_core::host::keys::Caller;
use brood_core::{Core, Result, refuse};

/// The SDKs send a volume's files to `api.DOMAIN` even when they reach the rest of the API by an address, and their
/// default domain is their vendor's. This one never resolves, and says in the error what to do.
const NO_DOMAIN: &str = "set-e2b-volume-api-url.invalid";

pub async fn create(
    core: SharedCore,
    caller: Who,
    headers: HeaderMap,
    Body(new, _): Body<NewVolume>,
) -> Answer<(StatusCode, Json<VolumeDetails>)> {
    new.unknown.check()?;
    let request = CreateVolume { name: new.name, size_mib: None };
    let volume = core.sandboxes.volumes.create(&caller, request).await?;
    Ok((StatusCode::CREATED, Json(details(&core, &caller, &headers, &volume.name).await?)))
}

pub async fn list(core: SharedCore, caller: Who) -> Answer<Json<Vec<VolumeSummary>>> {
    let volumes = core.sandboxes.volumes.list(&caller)?;
    Ok(Json(volumes.iter().map(|volume| VolumeSummary::named(short_name(&caller, &volume.name))).collect()))
}

pub async fn inspect(
    core: SharedCore,
    caller: Who,
    headers: HeaderMap,
    Path(name): Path<String>,
) -> Answer<Json<VolumeDetails>> {
    Ok(Json(details(&core, &caller, &headers, &name).await?))
}

pub async fn remove(core: SharedCore, caller: Who, Path(name): Path<String>) -> Answer<StatusCode> {
    core.sandboxes.volumes.remove(&caller, &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn details(core: &Core, caller: &Caller, headers: &HeaderMap, name: &str) -> Result<VolumeDetails> {
    let Caller::Key(key) = caller else { refuse!(Unauthorized, "a volume's token takes an API key") };
    let (grant, token) = tokens::issue(core, key, name).await?;
    let host = headers.get(HOST).and_then(|host| host.to_str().ok()).unwrap_or_default();
    Ok(VolumeDetails {
        summary: VolumeSummary::named(short_name(caller, &grant.volume)),
        token,
        domain: host.strip_prefix("api.").unwrap_or(NO_DOMAIN).into(),
    })
}
