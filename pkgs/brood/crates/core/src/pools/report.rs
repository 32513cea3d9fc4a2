//! A pool as the API shows it.

use crate::clock::monotonic_now;
use crate::templates::Template;
use brood_api::{self as api, Source};
use brood_pool::{Shortfall, Status, Target, Tier};
use std::time::Duration;

pub struct PoolState {
    pub target: Target,
    pub members: Vec<api::Member>,
    pub status: Status,
}

pub fn describe(template: &Template, PoolState { target, members, status }: PoolState) -> api::Pool {
    let count = |tier| members.iter().map(|member| u32::from(member.tier == tier)).sum();
    let milliseconds = |time: Duration| time.as_millis().try_into().unwrap_or(u64::MAX);
    let retry_in = status.retry_at.unwrap_or_default().saturating_sub(monotonic_now());
    let why_not_full = why_not_full(template, &status, retry_in);
    api::Pool {
        template: template.name.clone(),
        hot: count(Source::Hot),
        parked: count(Source::Parked),
        target_hot: status.wanted[Tier::Hot as usize],
        target_parked: status.wanted[Tier::Parked as usize],
        min_hot: target.hot,
        min_parked: target.parked,
        max_hot: target.range(Tier::Hot).1,
        max_parked: target.range(Tier::Parked).1,
        max_age_ms: target.max_age.map(milliseconds),
        idle_timeout_ms: target.idle_timeout.map(milliseconds),
        members,
        why_not_full,
        last_error: status.last_error,
        failures: status.failures,
        retry_in_ms: milliseconds(retry_in),
    }
}

fn why_not_full(template: &Template, status: &Status, retry_in: Duration) -> Option<String> {
    let why = match status.shortfall? {
        Shortfall::Asleep => "scaled to zero until the next create".into(),
        Shortfall::BackingOff => format!("backing off for {:.1} s", retry_in.as_secs_f64()),
        Shortfall::Starting(_) if template.snapshot.making.try_lock().is_err() => {
            "making its snapshot".into()
        }
        Shortfall::Starting(count) => format!("starting {count}"),
        Shortfall::BehindRequests => "waiting behind creates".into(),
        Shortfall::OutOfBudget => "waiting for its turn of the spawn_budget".into(),
    };
    match &status.last_error {
        Some(error) => Some(format!("{why}; failure {}: {error}", status.failures)),
        None => Some(why),
    }
}
