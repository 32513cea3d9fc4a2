//! From a request for a sandbox to one that runs: its checks, its ports, its key's quotas, its volumes, and then the ladder.

use super::birth::{self, Newborn};
use super::handle::Handle;
use super::lease::lease_of;
use super::model::{Profile, Running, Sandbox, Status};
use super::parts::Sandboxes;
use crate::clock::Now;
use crate::error::{Error, Result};
use crate::host::keys::Caller;
use crate::host::policy;
use crate::host::quotas::{Amounts, Intent};
use crate::pools::ladder::{self, AfterReply, Provenance, Wanted};
use crate::refuse;
use crate::state::defaults::{Defaults, check_env};
use crate::state::ingress::Ingress;
use crate::state::record::{IdempotencyKey, Purpose, Retention, check_supported};
use crate::templates::Template;
use crate::vm::{Equipment, OwnedCommand, Worker};
use brood_api::{CreateSandbox, Network, OnTimeout, limits};
use brood_wire::command::Spec;
use brood_wire::zygote::Shape;
use futures_util::future::OptionFuture;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A request that has been checked, and whose names are the host's own.
pub struct Order {
    pub template: Arc<Template>,
    pub request: CreateSandbox,
    /// What the sandbox's commands will inherit.
    pub defaults: Arc<Defaults>,
    /// Whether its previews need no token.
    pub is_public: bool,
    pub ingress: Option<Ingress>,
    pub retention: Option<Retention>,
    /// Whether the template has another size than its own.
    is_resized: bool,
    owner: Option<String>,
    purpose: Purpose,
    idempotency_key: Option<IdempotencyKey>,
    arrival: Instant,
}

pub enum Created {
    New(Handle, AfterReply),
    /// An earlier request had the same idempotency key.
    Before(Handle),
}

/// Refuses all that can be refused without looking at other sandboxes.
pub async fn order(
    shared: &Sandboxes,
    caller: &Caller,
    mut request: CreateSandbox,
    purpose: Purpose,
    idempotency_key: Option<IdempotencyKey>,
    arrival: Instant,
) -> Result<Order> {
    request.template = shared.templates.catalog.name_for(caller, &request.template)?;
    let mut template = shared.declared.complete(&mut request).await?;
    check_supported(&template.spec.requires)?;
    check_env(&request.env)?;
    if !request.ports.is_empty() && !caller.is_admin() {
        refuse!(
            Forbidden,
            "only an admin key may publish a port of the host; use a preview or `brood port-forward`"
        );
    }
    for mount in &mut request.volumes {
        mount.volume = caller.qualify(&mount.volume);
    }
    let shape = Shape {
        vcpus: request.vcpus.unwrap_or(template.spec.shape.vcpus),
        memory_mib: request.memory_mib.unwrap_or(template.spec.shape.memory_mib),
    };
    check_limits(&request, shape).map_err(Error::bad_request)?;
    if let Some(wanted) = &request.network {
        policy::check(wanted, &template.spec.network, caller.is_admin())?;
    }
    if purpose != Purpose::Kept && (request.wake || request.on_timeout == OnTimeout::Pause) {
        refuse!(BadRequest, "a sandbox that ends with its command cannot be paused; keep it");
    }
    if request.pause_disk_only && request.on_timeout != OnTimeout::Pause {
        refuse!(BadRequest, "a pause of the disk alone at its timeout needs a timeout that pauses");
    }
    if request.pause_disk_only && request.wake {
        refuse!(BadRequest, "use cannot wake a sandbox that its timeout pauses without its memory");
    }
    if request.undoable && purpose != Purpose::Kept {
        refuse!(BadRequest, "a sandbox that ends with its command cannot be undoable; keep it");
    }
    if request.undoable && request.volumes.iter().any(|mount| !mount.read_only) {
        refuse!(
            BadRequest,
            "an undoable sandbox cannot write to a volume, which an undo could not take back"
        );
    }
    let is_resized = shape != template.spec.shape;
    if is_resized {
        if template.spec.saved.is_some() {
            let name = &template.name;
            refuse!(BadRequest, "the template {name} was saved from a sandbox, whose size cannot change");
        }
        template = Arc::new(template.resized(shape, &shared.host.store));
    }
    Ok(Order {
        defaults: Arc::new(template.defaults.with_env(&request.env)),
        owner: caller.owner(),
        is_public: false,
        ingress: None,
        retention: None,
        template,
        request,
        is_resized,
        purpose,
        idempotency_key,
        arrival,
    })
}

fn check_limits(request: &CreateSandbox, shape: Shape) -> Result<(), String> {
    request.timeout_ms.map_or(Ok(()), limits::timeout)?;
    limits::metadata(&request.metadata)?;
    limits::sandbox(&request.limits)?;
    limits::mounts(&request.volumes)?;
    request.private_network.as_ref().map_or(Ok(()), limits::private_network)?;
    limits::ports(&request.ports)?;
    shape.check()
}

/// If this is dropped before it returns, the VM is killed and nothing is left of the sandbox.
pub async fn create(shared: &Arc<Sandboxes>, order: Order) -> Result<Created> {
    Ok(create_for(shared, order, None).await?.0)
}

/// Like [`create`]. It also returns `first_command`, running, if that could go out with the lease.
pub async fn create_for(
    shared: &Arc<Sandboxes>,
    mut order: Order,
    first_command: Option<&Spec>,
) -> Result<(Created, Option<OwnedCommand>)> {
    let key_lock = order.idempotency_key.as_ref().map(|key| shared.idempotency_locks.lock(&key.name));
    let _key_lock = OptionFuture::from(key_lock).await;
    if let Some(key) = &order.idempotency_key
        && let Some(before) = shared.registry.find(key)?
    {
        return Ok((Created::Before(before), None));
    }
    let listeners =
        order.request.ports.iter_mut().map(|port| shared.ports.bind(port)).collect::<Result<_>>()?;
    let request = &order.request;
    shared.volumes.make_way(&request.volumes).await;
    let intent = Intent::new(order.owner.as_deref(), Amounts::running(1, order.template.spec.shape));
    let _reserved = shared.ledger.reserve(intent.with_mounts(&request.volumes))?;
    let volumes = shared.volumes.open(&request.volumes).await?;
    let wanted = Wanted {
        template: &order.template,
        source: request.source,
        purpose: order.purpose,
        network: order.network(),
        equipment: Equipment {
            owner: order.owner.as_deref(),
            private_network: request.private_network.as_ref(),
            volumes: &volumes,
            cpus: request.limits.cpus,
        },
        first_command: first_command.filter(|_| order.may_start_with_lease()),
        arrival: order.arrival,
    };
    let draw_up = |worker: &Worker, provenance| {
        let sandbox = order.sandbox_on(worker, provenance);
        let lease = lease_of(&sandbox, &order.defaults)?;
        Ok((sandbox, lease))
    };
    let leased = ladder::lease(&shared.pools, &wanted, draw_up).await?;

    let ladder::Leased { worker, promise, tenant: mut sandbox, timings, started, after_reply } = leased;
    Arc::make_mut(&mut sandbox.profile).timings = timings;
    if order.is_resized {
        tokio::spawn(shared.templates.clone().remember_size(order.template));
    }
    let newborn = Newborn { sandbox, worker, promise, defaults: order.defaults, listeners };
    Ok((Created::New(birth::admit_new(shared, newborn), after_reply), started))
}

impl Order {
    fn network(&self) -> &Network {
        self.request.network.as_ref().unwrap_or(&self.template.spec.network)
    }

    /// A request with a key is sent again after a crash, so its command must not start before the lease has its file.
    /// An undoable sandbox takes a checkpoint first.
    fn may_start_with_lease(&self) -> bool {
        self.idempotency_key.is_none() && !self.request.undoable
    }

    fn sandbox_on(&self, worker: &Worker, Provenance { source, timings, warning }: Provenance) -> Sandbox {
        let Self { template, request, .. } = self;
        let now = Now::read();
        let profile = Profile {
            id: worker.id.clone(),
            template: template.name.clone(),
            owner: self.owner.clone(),
            parent: None,
            purpose: self.purpose,
            idempotency_key: self.idempotency_key.clone(),
            created_at: now.timestamp(Duration::ZERO),
            source,
            timings,
            metadata: request.metadata.clone(),
            image_id: template.spec.image_id.clone(),
            shape: template.spec.shape,
            disk_mib: template.spec.disk_mib,
            limits: request.limits,
            volumes: request.volumes.clone(),
            network: self.network().clone(),
            private_network: request.private_network.clone(),
            ports: request.ports.clone(),
            closed_ports: None,
            is_public: self.is_public,
            ingress: self.ingress.clone(),
            retention: self.retention,
            timeout_ms: request.timeout_ms,
            on_timeout: request.on_timeout,
            pause_disk_only: request.pause_disk_only,
            wakes_on_use: request.wake,
            is_undoable: request.undoable,
            checkpoints: Default::default(),
            last_rollback: None,
            next_command: None,
            requires: Vec::new(),
            unknown: Default::default(),
        };
        let running =
            Running { warning, ..Running::new(worker.pid, worker.address(), profile.deadline_from(now)) };
        Sandbox { profile: Arc::new(profile), status: Status::Running(running) }
    }
}
