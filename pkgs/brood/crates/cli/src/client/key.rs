//! Idempotency keys, which make a create safe to send again.

use anyhow::{Context, Result};
use hyper::header::HeaderValue;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Clone)]
pub struct IdempotencyKey(Arc<Mutex<State>>);

struct State {
    value: HeaderValue,
    /// Whether the user gave it, or a request with it may have made a sandbox.
    is_binding: bool,
}

pub fn random_hex<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(hex::encode(bytes))
}

/// Without one from the user, it is random.
pub fn idempotency_key(given: Option<String>) -> Result<IdempotencyKey> {
    let is_binding = given.is_some();
    let value = given.map_or_else(random_hex::<16>, Ok)?;
    let value = value.parse().context("the idempotency key has a control character")?;
    Ok(IdempotencyKey(Arc::new(State { value, is_binding }.into())))
}

impl IdempotencyKey {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn value(&self) -> HeaderValue {
        self.state().value.clone()
    }

    pub fn bind(&self) {
        self.state().is_binding = true;
    }

    /// A gateway sends each key to one host only, so it takes another key to reach another host. Says no if that could
    /// make a second sandbox.
    pub fn renew(&self) -> Result<bool> {
        let mut state = self.state();
        if !state.is_binding {
            state.value = random_hex::<16>()?.parse()?;
        }
        Ok(!state.is_binding)
    }
}
