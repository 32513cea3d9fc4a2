//! Following a build's streamed answer.

use crate::client::{Body, Client, Lines};
use crate::show;
use anyhow::{Context, Result};
use brood_api::{BuildEvent, BuildTemplate, Built};
use hyper::Method;
use serde::Deserialize;

/// Only `event` is read, so that a kind from a later release is skipped and a damaged line is not.
#[derive(Deserialize)]
struct EventName {
    event: String,
}

pub async fn follow(client: &Client, request: &BuildTemplate) -> Result<Built> {
    let body =
        client.send(Method::POST, "/v1/templates", "application/x-ndjson", Body::json(request)?).await?;
    let mut lines = Lines::new(body);
    let mut progress = show::BuildProgress::default();
    while let Some(line) = lines.next().await.context(client.hang_up())? {
        match event(&line).context("cannot read the daemon's answer")? {
            Some(BuildEvent::Status { text }) => progress.status(&text),
            Some(BuildEvent::Layer { digest, bytes, size }) => progress.layer(digest, bytes, size),
            Some(BuildEvent::Step { number, of, text, cached, .. }) => {
                progress.step(number, of, &text, cached)
            }
            Some(BuildEvent::Log { text }) => progress.log(&text),
            Some(BuildEvent::Built { built }) => return Ok(*built),
            Some(BuildEvent::Failed { error }) => return Err(error.into()),
            None => {}
        }
    }
    anyhow::bail!(client.hang_up())
}

fn event(line: &[u8]) -> serde_json::Result<Option<BuildEvent>> {
    if line.trim_ascii().is_empty() {
        return Ok(None);
    }
    let EventName { event } = serde_json::from_slice(line)?;
    ["status", "layer", "step", "log", "built", "failed"]
        .contains(&&*event)
        .then(|| brood_api::lenient::from_slice(line))
        .transpose()
}

#[test]
fn only_unknown_kinds_are_skipped() {
    assert!(matches!(event(br#"{"event":"later"}"#), Ok(None)));
    assert!(matches!(event(br#"{"event":"status","text":""}"#), Ok(Some(_))));
    assert!(event(br#"{"event":"built"}"#).is_err());
}
