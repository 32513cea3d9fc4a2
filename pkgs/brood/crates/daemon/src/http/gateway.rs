//! A gateway finds the host of a sandbox from its id. Where it had to choose one itself, it says so in a header, and
//! the host then serves only what any other would serve the same.

use axum::http::HeaderMap;
use brood_api::CreateSandbox;
use brood_core::host::keys::Caller;
use brood_core::state::record::IdempotencyKey;
use brood_core::upkeep::readiness;
use brood_core::{Core, Result};

pub const ROUTE_HEADER: &str = "brood-route";

/// Says whether a gateway chose this host, and might as well have chosen another.
pub fn is_for_any_host(headers: &HeaderMap) -> bool {
    headers.contains_key(ROUTE_HEADER)
}

/// Checks what a create must pass before all else, if it is for any host.
pub fn check_create(
    core: &Core,
    caller: &Caller,
    headers: &HeaderMap,
    request: &CreateSandbox,
    idempotency_key: Option<&IdempotencyKey>,
) -> Result<()> {
    if !is_for_any_host(headers) {
        return Ok(());
    }
    readiness::check_create_for_any_host(core, caller, request, idempotency_key)
}
