//! The client that follows a build, if there is one.

use crate::error::Result;
use crate::refuse;
use brood_api::BuildEvent;
use tokio::sync::mpsc;

/// A client that is further behind misses reports. The outcome does not come this way.
const BACKLOG: usize = 256;
/// How much text one event may have, which bounds what the backlog holds.
const MAX_LOG_BYTES: usize = 4096;

#[derive(Default)]
pub struct BuildProgress(Option<mpsc::Sender<BuildEvent>>);

impl BuildProgress {
    /// Makes the progress of a build that a client follows. Dropping the receiver cancels the build.
    pub fn followed() -> (Self, mpsc::Receiver<BuildEvent>) {
        let (sender, events) = mpsc::channel(BACKLOG);
        (Self(Some(sender)), events)
    }

    pub fn report(&self, event: BuildEvent) {
        if let Some(client) = &self.0 {
            let _ = client.try_send(event);
        }
    }

    /// Reports an event that must not be missed. A slow client holds the build up.
    pub async fn deliver(&self, event: BuildEvent) {
        if let Some(client) = &self.0 {
            let _ = client.send(event).await;
        }
    }

    pub async fn log(&self, mut text: &str) {
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.floor_char_boundary(MAX_LOG_BYTES));
            self.deliver(BuildEvent::Log { text: piece.into() }).await;
            text = rest;
        }
    }

    pub fn status(&self, text: &str) {
        self.report(BuildEvent::Status { text: text.into() });
    }

    /// Drops `work` if the client leaves, so it must be work that then leaves nothing behind.
    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(client) = &self.0 else { return work.await };
        tokio::select! {
            outcome = work => outcome,
            () = client.closed() => refuse!(BadRequest, "the build was cancelled"),
        }
    }
}
