//! The real zygote and `brood-net`, on the sockets that the configuration names.

mod gauges;
mod network;
mod zygote;

use super::platform::{Platform, Urgency};
use crate::error::Result;
use crate::host::gauges::Gauges;
use crate::host::settings::LiveSettings;
use brood_wire::net;
use brood_wire::zygote::Spawn;
use futures_util::future::BoxFuture;
use gauges::KernelGauges;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use zygote::Zygote;

pub struct System {
    zygote: Zygote,
    settings: LiveSettings,
}

impl System {
    /// It connects to each process when it first needs it.
    pub fn platform(settings: LiveSettings) -> Arc<dyn Platform> {
        Arc::new(Self { zygote: Zygote::new(settings.clone()), settings })
    }
}

impl Platform for System {
    fn spawn(
        &self,
        spawn: Spawn,
        files: [OwnedFd; 2],
        urgency: Urgency,
    ) -> BoxFuture<'_, Result<(u32, OwnedFd)>> {
        Box::pin(self.zygote.spawn(spawn, files, urgency))
    }

    fn watch(&self, pid: u32) -> Option<OwnedFd> {
        let pid = Pid::from_raw(pid.try_into().ok()?)?;
        pidfd_open(pid, PidfdFlags::empty()).ok()
    }

    fn kill(&self, id: &str) {
        self.zygote.kill(id);
    }

    fn list(&self) -> BoxFuture<'_, Result<Vec<(String, u32)>>> {
        Box::pin(self.zygote.list())
    }

    fn limit_cpu<'a>(&'a self, id: &'a str, millicores: u32) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.zygote.limit_cpu(id, millicores))
    }

    fn ask_network(&self, request: net::Request) -> BoxFuture<'_, Result<(net::Reply, Option<OwnedFd>)>> {
        Box::pin(network::ask(&self.settings, request))
    }

    fn open_gauges(&self) -> Result<Arc<dyn Gauges>> {
        Ok(Arc::new(KernelGauges::open(&self.settings.now().config.state_dir)?))
    }
}
