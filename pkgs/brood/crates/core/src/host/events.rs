//! What happens on the host, told once for the event stream, the metrics and the journal.

use crate::clock;
use crate::error::Error;
use crate::host::metrics::{Counter, Metrics};
use brood_api::{EndCause, Event, Source, Timings};
use brood_pool::Reap;
use futures_util::{Stream, StreamExt};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::broadcast::{self, error::RecvError};

/// How far a reader can fall behind before it misses events.
const BACKLOG: usize = 4096;
/// The journal hears of an event this much later, so that its work never comes before a reply.
const JOURNAL_DELAY: Duration = Duration::from_millis(50);

/// The sandbox that an event is about.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub id: &'a str,
    pub template: &'a str,
    pub owner: Option<&'a str>,
}

pub struct Events {
    sender: broadcast::Sender<Arc<Event>>,
    pub metrics: Metrics,
}

impl Events {
    pub fn start() -> Arc<Self> {
        let (sender, mut receiver) = broadcast::channel(BACKLOG);
        tokio::spawn(async move {
            loop {
                let idle = receiver.is_empty();
                let Some(event) = next(&mut receiver).await else { return };
                if idle {
                    tokio::time::sleep(JOURNAL_DELAY).await;
                }
                log(&event);
            }
        });
        Arc::new(Self { sender, metrics: Metrics::default() })
    }

    /// Returns the events from now on.
    pub fn follow(&self) -> impl Stream<Item = Arc<Event>> + use<> {
        futures_util::stream::unfold(self.sender.subscribe(), async |mut receiver| {
            Some((next(&mut receiver).await?, receiver))
        })
        .boxed()
    }

    fn send(&self, kind: &str, template: &str, event: Event) {
        let time = clock::timestamp(Duration::ZERO);
        let template = Some(template.into());
        let _ = self.sender.send(Arc::new(Event { time, kind: kind.into(), template, ..event }));
    }

    fn tell(&self, kind: &str, template: &str, id: Option<&str>, cause: Option<String>, message: String) {
        self.send(kind, template, Event { id: id.map(Into::into), cause, message, ..Event::default() });
    }

    fn tell_of(&self, kind: &str, sandbox: Subject, cause: Option<String>, message: String) {
        let id = Some(sandbox.id.into());
        let owner = sandbox.owner.map(Into::into);
        self.send(kind, sandbox.template, Event { id, owner, cause, message, ..Event::default() });
    }

    /// Tells that a sandbox was `paused`, `resumed` or `imported`, as `what` says.
    pub fn changed(&self, sandbox: Subject, what: &str) {
        let message = format!("{what} {} of {}", sandbox.id, sandbox.template);
        self.tell_of(&format!("sandbox_{what}"), sandbox, None, message);
    }

    pub fn checkpointed(&self, sandbox: Subject, checkpoint: &str) {
        let message = format!("took the checkpoint {checkpoint} of {}", sandbox.id);
        self.tell_of("sandbox_checkpointed", sandbox, None, message);
    }

    pub fn rolled_back(&self, sandbox: Subject, checkpoint: &str) {
        let message = format!("rolled {} back to its checkpoint {checkpoint}", sandbox.id);
        self.tell_of("sandbox_rolled_back", sandbox, None, message);
    }

    pub fn interrupted(&self, sandbox: Subject, cause: EndCause, reason: &str) {
        let Subject { id, template, .. } = sandbox;
        self.metrics.count(Counter::Ends, template, &cause.to_string());
        let message = format!("{id} of {template} is back at its last pause or checkpoint: {reason}");
        self.tell_of("sandbox_interrupted", sandbox, Some(cause.to_string()), message);
    }

    pub fn created(&self, sandbox: Subject, source: Source, timings: &Timings) {
        let Subject { id, template, .. } = sandbox;
        self.metrics.count(Counter::Creates, template, &source.to_string());
        self.metrics.time(source, timings);
        let message = format!("created {id} of {template}, from {source} in {:.3} ms", timings.total_ms);
        self.tell_of("sandbox_created", sandbox, Some(source.to_string()), message);
    }

    pub fn create_failed(&self, template: &str, error: &Error) {
        self.metrics.count(Counter::CreateFailures, template, &error.code.to_string());
        self.tell("create_failed", template, None, Some(error.code.to_string()), error.to_string());
    }

    pub fn ended(&self, sandbox: Subject, cause: EndCause, reason: &str) {
        let Subject { id, template, .. } = sandbox;
        self.metrics.count(Counter::Ends, template, &cause.to_string());
        let message = format!("{id} of {template} ended: {reason}");
        self.tell_of("sandbox_ended", sandbox, Some(cause.to_string()), message);
    }

    /// Tells that a pool's member went unused. `detail` is how it died, if it did.
    pub fn reaped(&self, template: &str, id: &str, why: Reap, detail: Option<&str>) {
        let cause = format!("{why:?}").to_lowercase();
        self.metrics.count(Counter::Reaps, template, &cause);
        let message = format!("reaped the member {id} of {template}: {}", detail.unwrap_or(&cause));
        self.tell("member_reaped", template, Some(id), Some(cause), message);
    }

    pub fn refill_failed(&self, template: &str, error: &Error) {
        let code = error.code.to_string();
        let message = format!("cannot refill {template}: {error}");
        self.metrics.count(Counter::RefillFailures, template, &code);
        self.tell("refill_failed", template, None, Some(code), message);
    }

    pub fn snapshot_set_aside(&self, template: &str, why: &str) {
        let message = format!("set the snapshot of {template} aside: {why}");
        self.tell("snapshot_set_aside", template, None, None, message);
    }
}

async fn next(receiver: &mut broadcast::Receiver<Arc<Event>>) -> Option<Arc<Event>> {
    match receiver.recv().await {
        Ok(event) => Some(event),
        Err(RecvError::Closed) => None,
        Err(RecvError::Lagged(count)) => Some(Arc::new(Event {
            time: clock::timestamp(Duration::ZERO),
            kind: "events_missed".into(),
            message: format!("{count} events were missed"),
            ..Event::default()
        })),
    }
}

fn log(Event { kind, template, id, cause, message, .. }: &Event) {
    let template = template.as_deref();
    let id = id.as_deref();
    let cause = cause.as_deref();
    let is_routine = matches!(
        kind.as_str(),
        "sandbox_created"
            | "sandbox_paused"
            | "sandbox_resumed"
            | "sandbox_checkpointed"
            | "sandbox_rolled_back"
            | "sandbox_ended"
            | "member_reaped"
    );
    let has_bad_cause = matches!(cause, Some("died" | "unresponsive" | "seccomp" | "killed" | "failed"));
    if !is_routine || has_bad_cause {
        tracing::warn!(event = kind, template, id, cause, "{message}");
    } else {
        tracing::info!(event = kind, template, id, cause, "{message}");
    }
}
