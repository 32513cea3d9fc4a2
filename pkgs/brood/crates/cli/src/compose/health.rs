//! Health checks. The daemon runs none, so they run only while somebody asks.

use super::instance::{Instance, State};
use crate::client::{Body, Client, sandbox_route};
use anyhow::{Result, bail};
use brood_api::{Command, Completed, Healthcheck};
use hyper::Method;
use std::time::{Duration, Instant, SystemTime};

/// While we wait, a check runs at least this often, so that a long interval does not hold up a start.
const PAUSE: Duration = Duration::from_secs(1);
const QUOTED_CHARS: usize = 300;

/// Docker's defaults apply.
struct Patience {
    start_period: Duration,
    interval: Duration,
    retries: u32,
}

impl Patience {
    fn of(check: &Healthcheck) -> Self {
        Self {
            start_period: Duration::from_millis(check.start_period_ms.unwrap_or(0)),
            interval: Duration::from_millis(check.interval_ms.unwrap_or(30_000)),
            retries: check.retries.unwrap_or(3),
        }
    }
}

/// Why it failed, if it did.
async fn probe(client: &Client, instance: &Instance, check: &Healthcheck) -> Result<Option<String>> {
    let command = Command {
        argv: check.command.clone(),
        user: instance.settings.user.clone(),
        workdir: instance.settings.workdir.clone(),
        timeout_ms: check.timeout_ms.filter(|ms| *ms > 0).or(Some(30_000)),
        ..Command::default()
    };
    let path = sandbox_route(&instance.sandbox.id) + "/exec";
    let Completed { exit, stdout, stderr, .. } =
        client.insist(Method::POST, &path, || Body::json(&command)).await?;
    let output = exit.message.unwrap_or(stdout + &stderr);
    let start = output.char_indices().rev().nth(QUOTED_CHARS).map_or(0, |(index, _)| index);
    let why = format!("its check exited with {}: {}", exit.code, output[start..].trim());
    Ok((exit.code != 0).then(|| why.trim_end_matches([':', ' ']).into()))
}

/// Until the check passes. Only one failure in each interval counts, so a service has as long as Docker gives it.
pub async fn wait(client: &Client, instance: &Instance) -> Result<()> {
    let Some(check) = &instance.settings.healthcheck else { return Ok(()) };
    let Patience { start_period, interval, retries } = Patience::of(check);
    let pause = check.start_interval_ms.map_or(PAUSE, Duration::from_millis).min(interval).min(PAUSE);
    let began = Instant::now();
    let mut counted = Instant::now();
    let mut failures = 0;
    loop {
        match instance.state(client).await? {
            State::Running(_) => {}
            state => bail!("it {state}"),
        }
        let counts = began.elapsed() >= start_period && counted.elapsed() >= interval;
        let Some(why) = probe(client, instance, check).await? else { return Ok(()) };
        if counts {
            counted = Instant::now();
            failures += 1;
            if failures >= retries {
                bail!("it is unhealthy: {why}");
            }
        }
        tokio::time::sleep(pause).await;
    }
}

/// By one run of the check, if it has one.
pub async fn now(client: &Client, instance: &Instance) -> Result<Option<&'static str>> {
    let Some(check) = &instance.settings.healthcheck else { return Ok(None) };
    if probe(client, instance, check).await?.is_none() {
        return Ok(Some("healthy"));
    }
    let Patience { start_period, interval, retries } = Patience::of(check);
    let created = humantime::parse_rfc3339(&instance.sandbox.created_at)?;
    let age = SystemTime::now().duration_since(created).unwrap_or_default();
    let is_young = age.saturating_sub(start_period) < interval.saturating_mul(retries);
    Ok(Some(if is_young { "starting" } else { "unhealthy" }))
}
