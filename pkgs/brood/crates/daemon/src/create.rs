//! From a request for a sandbox to one that runs: its checks, its ports, its key's quotas, its volumes, and then the ladder.

use crate::daemon::Daemon;
use crate::defaults::check_env;
use crate::error::{bad_request, refuse};
use crate::keys::Caller;
use crate::label::{Key, Purpose};
use crate::ladder::{self, Afterwards, Leased, Order};
use crate::ledger::Intent;
use crate::network;
use anyhow::Result;
use brood_api::limits;
use brood_api::{CreateSandbox, OnTimeout, Sandbox};
use brood_wire::zygote::Shape;
use futures_util::future::OptionFuture;
use std::sync::Arc;
use std::time::Instant;

pub enum Created {
    New(Sandbox, Afterwards),
    /// An earlier request had the same key.
    Before(Sandbox),
}

impl Daemon {
    /// Refuses all that can be refused without looking at other sandboxes.
    pub async fn order(
        &self,
        caller: &Caller,
        mut request: CreateSandbox,
        purpose: Purpose,
        key: Option<Key>,
        arrival: Instant,
    ) -> Result<Order> {
        request.template = self.templates.name_for(caller, &request.template)?;
        let mut template = self.declared.complete(&mut request).await?;
        crate::label::check_supported(&template.spec.requires)?;
        check_env(&request.env)?;
        if !request.ports.is_empty() && !caller.is_admin() {
            refuse!(
                Forbidden,
                "only an admin key may publish a port of the host; use a preview or `brood port-forward`"
            );
        }
        request.volumes.iter_mut().for_each(|mount| mount.volume = caller.qualify(&mount.volume));
        let own = template.spec.shape;
        let shape = Shape {
            vcpus: request.vcpus.unwrap_or(own.vcpus),
            memory_mib: request.memory_mib.unwrap_or(own.memory_mib),
        };
        (request.timeout_ms.map_or(Ok(()), limits::timeout))
            .and(limits::metadata(&request.metadata))
            .and(limits::sandbox(&request.limits))
            .and(limits::mounts(&request.volumes))
            .and(request.private_network.as_ref().map_or(Ok(()), limits::private_network))
            .and(limits::ports(&request.ports))
            .and(shape.check())
            .map_err(bad_request)?;
        if let Some(wanted) = &request.network {
            network::check(wanted, &template.spec.network, caller.is_admin())?;
        }
        if purpose != Purpose::Kept && (request.wake || request.on_timeout == OnTimeout::Pause) {
            refuse!(BadRequest, "a sandbox that ends with its command cannot be paused; keep it");
        }
        let resized = shape != own;
        if resized && template.spec.saved.is_some() {
            refuse!(
                BadRequest,
                "the template {} was saved from a sandbox, whose size cannot change",
                template.name
            );
        }
        if resized {
            template = Arc::new(template.resized(shape, &self.launcher.store));
        }
        Ok(Order {
            template,
            resized,
            request,
            owner: caller.owner(),
            purpose,
            key,
            arrival,
            is_public: false,
        })
    }

    pub async fn create(self: &Arc<Self>, mut order: Order) -> Result<Created> {
        let turn = order.key.as_ref().map(|key| self.sandboxes.turn(&format!("key {}", key.name)));
        let _turn = OptionFuture::from(turn).await;
        if let Some(before) = order.key.as_ref().map(|key| self.sandboxes.find(key)).transpose()?.flatten() {
            return Ok(Created::Before(before));
        }
        let listeners: Vec<_> =
            order.request.ports.iter_mut().map(|port| self.bind(port)).collect::<Result<_>>()?;
        let (shape, mounts) = (order.template.spec.shape, &order.request.volumes);
        let intent = Intent { mounts: mounts.clone(), ..Intent::sandboxes(order.owner.clone(), 1, shape) };
        let _reserved = self.reserve(intent)?;
        let volumes = self.volumes.open(mounts, &self.launcher).await?;
        let (leased, afterwards) = ladder::lease(&self.launcher, &self.pools, &order, &volumes).await?;
        if order.resized {
            tokio::spawn(self.templates.clone().remember_size(order.template));
        }
        let sandbox = self.admit(leased);
        if !listeners.is_empty() {
            self.publish(&sandbox.id, listeners);
        }
        Ok(Created::New(sandbox, afterwards))
    }

    pub fn admit(&self, leased: Leased) -> Sandbox {
        let sandbox = leased.record.sandbox.clone();
        self.sandboxes.store(&leased.record, &leased.worker);
        self.sandboxes.insert(leased);
        self.launcher.events.created(&sandbox);
        sandbox
    }
}
