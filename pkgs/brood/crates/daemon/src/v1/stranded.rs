//! Commands whose stream broke off at a gateway. A host cannot tell a gateway that crashed from a client that left, so
//! each waits a little for its client before it is killed.

use super::attachment::Attachment;
use brood_api::limits::GATEWAY_PATIENCE;
use brood_core::support::lock;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use tokio::sync::oneshot;

/// A client's request for the command.
type Claim = oneshot::Sender<Attachment>;
/// The tasks that keep a command each, by sandbox and command.
type Keepers = HashMap<(String, u64), oneshot::Sender<Claim>>;

#[derive(Clone, Default)]
pub struct Stranded(Arc<Mutex<Keepers>>);

impl Stranded {
    pub(super) fn keep(self, attachment: Attachment) {
        let key = attachment.name();
        let stopping = attachment.core.host.stopping.clone();
        let (sender, claim) = oneshot::channel();
        lock(&self.0).insert(key.clone(), sender);
        tokio::spawn(async move {
            let wanted = async {
                attachment.detach().await.ok()?;
                claim.await.ok()
            };
            let claim = tokio::select! {
                claim = tokio::time::timeout(GATEWAY_PATIENCE, wanted) => claim.ok().flatten(),
                () = stopping.begun() => None,
            };
            lock(&self.0).remove(&key);
            match claim {
                // The next daemon waits for its client.
                None if stopping.has_begun() => attachment.leave_to_next_daemon(),
                None => drop(attachment),
                Some(claim) => drop(claim.send(attachment)),
            }
        });
    }

    pub(super) async fn take(&self, sandbox: &str, command: u64) -> Option<Attachment> {
        let (claim, attachment) = oneshot::channel();
        lock(&self.0).remove(&(sandbox.into(), command))?.send(claim).ok()?;
        attachment.await.ok()
    }
}
