//! Mapping the working set of a pool's member while it waits.
//!
//! KVM maps pages ahead only through a vCPU that is stopped. The work comes in batches between the turns of the
//! worker's loop, so that a lease or a probe never waits for all of it.

use crate::session::Session;
use anyhow::{Result, ensure};
use brood_wire::agent::{FORK_AHEAD_REVISION, ToAgent};
use brood_wire::worker::Reply;
use std::time::Duration;

impl Session {
    pub fn begin_mapping_ahead(&mut self, call: u64) -> Result<()> {
        ensure!(self.terms.is_none(), "the worker is leased already");
        self.end_mapping_ahead()?;
        self.vm.begin_mapping_ahead();
        self.mapping = Some(call);
        if self.agent_revision >= FORK_AHEAD_REVISION {
            self.guest.queue(&ToAgent::ForkAhead);
            self.ping(None, Duration::ZERO)?;
        }
        Ok(())
    }

    /// A call that waits for the agent goes first.
    pub fn is_mapping_due(&self) -> bool {
        self.mapping.is_some() && self.pings.is_empty()
    }

    pub fn map_ahead_when_due(&mut self) -> Result<()> {
        if !self.is_mapping_due() {
            return Ok(());
        }
        if self.vm.is_running() {
            self.vm.pause()?;
        }
        if self.vm.map_some_ahead()? {
            self.end_mapping_ahead()?;
        }
        Ok(())
    }

    /// A hot member runs again afterwards, whether or not all of the work is done.
    pub fn end_mapping_ahead(&mut self) -> Result<()> {
        let Some(call) = self.mapping.take() else { return Ok(()) };
        self.reply(call, Ok(Reply::Done));
        if !self.parked && !self.vm.is_running() {
            self.vm.resume()?;
        }
        Ok(())
    }
}
