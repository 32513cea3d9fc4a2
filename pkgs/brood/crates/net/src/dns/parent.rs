//! The resolver's end of its link to `brood-net serve`. Verdicts come in any order.

use super::question::{Question, Verdict};
use anyhow::Result;
use brood_wire::frame::{self, Decoder};
use std::cell::RefCell;
use std::collections::HashMap;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};

/// The queue is bounded by the limit on queries in flight.
pub struct Parent(mpsc::UnboundedSender<(Question, oneshot::Sender<Verdict>)>);

impl Parent {
    /// The future carries the questions, and ends when the parent does.
    pub fn new(mut link: UnixStream) -> (Self, impl Future<Output = Result<()>>) {
        let (sender, mut questions) = mpsc::unbounded_channel();
        let conversation = async move {
            let (mut reader, mut writer) = link.split();
            let waiting = RefCell::new(HashMap::<u64, oneshot::Sender<Verdict>>::new());
            let asking = async {
                for ticket in 0.. {
                    let Some((question, asker)) = questions.recv().await else { break };
                    waiting.borrow_mut().insert(ticket, asker);
                    writer.write_all(&frame::encode(&(ticket, question))).await?;
                }
                Ok(())
            };
            let hearing = async {
                let mut decoder = Decoder::default();
                let mut buffer = [0; 4096];
                while let length @ 1.. = reader.read(&mut buffer).await? {
                    decoder.push(&buffer[..length]);
                    while let Some((ticket, verdict)) = decoder.pop::<(u64, Verdict)>()? {
                        // The asker may have run out of time.
                        waiting.borrow_mut().remove(&ticket).map(|asker| asker.send(verdict));
                    }
                }
                Ok(())
            };
            tokio::select! { outcome = asking => outcome, outcome = hearing => outcome }
        };
        (Self(sender), conversation)
    }

    pub async fn ask(&self, question: Question) -> Option<Verdict> {
        let (asker, verdict) = oneshot::channel();
        self.0.send((question, asker)).ok()?;
        verdict.await.ok()
    }
}
