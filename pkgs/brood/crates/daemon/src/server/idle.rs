//! How long a connection on TCP may wait for its next request.

use crate::http::Visitor;
use hyper::rt::{Sleep, Timer};
use hyper_util::rt::TokioTimer;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// For a TLS handshake, and for the head of a request from a client that has shown no key.
pub const STRANGERS_TIME: Duration = Duration::from_secs(30);
/// E2B's Python SDK keeps an idle connection for 5 minutes. If we closed it sooner, a call could cross the closing, and
/// fail.
const TRUSTED_TIME: Duration = Duration::from_mins(6);

#[derive(Clone)]
pub struct IdleLimit {
    pub visitor: Arc<Visitor>,
    pub for_stranger: Duration,
    pub for_trusted: Duration,
}

impl IdleLimit {
    pub fn of(visitor: Arc<Visitor>) -> Self {
        Self { visitor, for_stranger: STRANGERS_TIME, for_trusted: TRUSTED_TIME }
    }

    pub fn current(&self) -> Duration {
        if self.visitor.is_trusted() { self.for_trusted } else { self.for_stranger }
    }
}

/// hyper takes one limit for all the heads of a connection of HTTP/1, and uses its timer for nothing else. So it is
/// given the stranger's limit, and this timer adds the rest.
impl Timer for IdleLimit {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(self.now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        TokioTimer::new().sleep_until(deadline + (self.current() - self.for_stranger))
    }
}
