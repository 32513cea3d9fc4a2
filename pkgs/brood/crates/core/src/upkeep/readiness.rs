//! Whether the host is ready for creates, and how many of a fleet's it should get.

use super::drain;
use crate::error::Result;
use crate::host::keys::Caller;
use crate::parts::Core;
use crate::refuse;
use crate::state::record::IdempotencyKey;
use crate::templates::build::shape_of;
use brood_api::{CreateSandbox, HostState};
use std::sync::Arc;
use std::time::Duration;

/// HAProxy's limit.
const MAX_WEIGHT: u32 = 256;
const INTERVAL: Duration = Duration::from_millis(250);
/// Ends each refusal of what is local to one host.
pub const NAME_THE_HOST: &str = "name the host with `brood --on NAME`, or in the header Brood-Host";

/// Sandboxes that a drain paused come first, so that new ones cannot take their memory.
pub(super) async fn enter_service(core: Arc<Core>) {
    drain::resume_drained(&core).await;
    while !core.service.is_warm() {
        if why_cold(&core).is_none() {
            core.service.set_warm().await;
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Names the first declared template that is not ready for creates.
fn why_cold(core: &Core) -> Option<String> {
    let settings = core.host.settings.now();
    let first = settings.config.templates.keys().find_map(|name| why_template_is_cold(core, name));
    first.or_else(|| core.declared.is_applying().then(|| "declared templates are being built".into()))
}

fn why_template_is_cold(core: &Core, name: &str) -> Option<String> {
    let Some(entry) = core.catalog.get(name).ok().filter(|entry| entry.template.snapshot.exists()) else {
        let failure = core.declared.failure(name);
        return Some(format!("the template {name}: {}", failure.as_deref().unwrap_or("being built")));
    };
    let pool = core.pools.describe(&entry.template, entry.pool?);
    let is_short = pool.hot + pool.parked < pool.min_hot + pool.min_parked;
    let may_be_empty = pool.idle_timeout_ms.is_some();
    (is_short && !may_be_empty)
        .then(|| format!("the pool of {name}: {}", pool.why_not_full.as_deref().unwrap_or("filling")))
}

/// Returns the host's share of a gateway's creates, or why it takes none.
pub fn weight(core: &Core) -> Result<u32, String> {
    let mut declared = core.catalog.all();
    declared.retain(|entry| entry.declared);
    let shapes = declared.iter().map(|entry| entry.template.spec.shape);
    let smallest = shapes.min_by_key(|shape| shape.host_memory_mib());
    let shape = smallest.unwrap_or_else(|| shape_of(&Default::default()));
    core.host.capacity.check_sandbox(shape).map_err(|error| error.to_string())?;
    if !core.service.is_warm() {
        return Err(why_cold(core).unwrap_or_else(|| "it is resuming sandboxes".into()));
    }
    let members: u32 = core.pools.describe_all(&declared).iter().map(|pool| pool.hot + pool.parked).sum();
    // With empty pools it can still restore.
    Ok((1 + members).min(MAX_WEIGHT))
}

/// Says why parts of the configuration are not in force.
pub fn config_errors(core: &Core) -> Vec<String> {
    [core.declared.problems(), core.host.keys.problems()].concat()
}

pub fn describe(core: &Core) -> Result<brood_api::Host> {
    let host = &core.host;
    let weight = weight(core);
    let state = if host.capacity.is_draining() {
        HostState::Draining
    } else if core.service.is_warm() {
        HostState::Ready
    } else {
        HostState::Warming
    };
    Ok(brood_api::Host {
        id: host.id.clone(),
        name: host.settings.now().config.fleet.as_ref().map(|fleet| fleet.name.clone()),
        version: env!("CARGO_PKG_VERSION").into(),
        state,
        weight: weight.clone().unwrap_or(0),
        why_not_ready: weight.err(),
        applying: core.declared.is_applying(),
        blank_workers: core.pools.blank_workers(),
        config_errors: config_errors(core),
        capacity: host.capacity.describe()?,
    })
}

/// Returns the metrics as OpenMetrics text.
pub fn metrics(core: &Core) -> Result<String> {
    let mut paused = 0;
    core.sandboxes.registry.each(|sandbox| paused += u64::from(sandbox.paused_by().is_some()));
    let pools = core.pools.describe_all(&core.catalog.all());
    core.host.events.metrics.render(&pools, &describe(core)?, paused)
}

/// Checks a create for which a gateway chose this host. It must ask for nothing that another host would lack.
pub fn check_create_for_any_host(
    core: &Core,
    caller: &Caller,
    request: &CreateSandbox,
    idempotency_key: Option<&IdempotencyKey>,
) -> Result<()> {
    let CreateSandbox { template, volumes, private_network, ports, .. } = request;
    if !core.host.settings.now().config.templates.contains_key(template) {
        refuse!(
            LocalToHost,
            "the fleet declares no template {template:?}, and any other is local to one host; {NAME_THE_HOST}"
        );
    }
    let has_own_template = core.catalog.name_for(caller, template)? != *template;
    for (is_asked_for, what) in [
        (has_own_template, "the key's own template of that name"),
        (!volumes.is_empty(), "a volume"),
        (private_network.is_some(), "a private network"),
        (!ports.is_empty(), "a published port"),
    ] {
        if is_asked_for {
            refuse!(LocalToHost, "{what} is local to one host, and this is a fleet; {NAME_THE_HOST}");
        }
    }
    let is_repeat = match idempotency_key {
        Some(key) => core.sandboxes.registry.find(key)?.is_some(),
        None => false,
    };
    if !core.service.is_warm() && !is_repeat {
        refuse!(NotReady, "this host is warming up, and takes no creates from a gateway yet");
    }
    Ok(())
}
