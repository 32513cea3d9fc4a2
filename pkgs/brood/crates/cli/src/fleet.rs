//! Draining a host, moving sandboxes between hosts, and making keys for all of them.

use crate::client::{Body, Client, code_of, random_hex, sandbox_route};
use crate::{show, streams};
use anyhow::Result;
use brood_api::{Drain, Drained, ErrorCode, LeftBehind, Sandbox, Undrained};
use hyper::Method;
use sha2::{Digest, Sha256};
use std::path::Path;

const DRAIN: &str = "/v1/host/drain";

/// Returns the exit status.
pub async fn drain(client: &Client, timeout_ms: Option<u64>, json: bool) -> Result<u8> {
    let outcome: Drained = loop {
        match client.insist(Method::POST, DRAIN, || Body::json(&Drain { timeout_ms })).await {
            Err(error) if code_of(&error) == Some(ErrorCode::Restarting) => {}
            outcome => break outcome?,
        }
    };
    show::either(json, &outcome, |it| it.paused.iter().map(|id| show::line(id)).collect())?;
    Ok(complain(&outcome.left, "runs on"))
}

pub async fn end_drain(client: &Client, json: bool) -> Result<u8> {
    let outcome: Undrained = client.insist(Method::DELETE, DRAIN, || Ok(Body::empty())).await?;
    show::either(json, &outcome, |it| it.resumed.iter().map(|id| show::line(id)).collect())?;
    Ok(complain(&outcome.left, "stays paused"))
}

fn complain(left: &[LeftBehind], fate: &str) -> u8 {
    left.iter().for_each(|LeftBehind { id, reason }| show::notice(&format!("{id} {fate}: {reason}")));
    (!left.is_empty()).into()
}

pub async fn export(client: &Client, id: &str, path: &Path) -> Result<u8> {
    let sandbox: Sandbox = client.get(&sandbox_route(id)).await?;
    if sandbox.checkpoints > 0 {
        show::notice(&format!("an export has no checkpoints, so those of {id} stay on this host"));
    }
    streams::download(client, &(sandbox_route(id) + "/export"), path).await
}

pub async fn import(client: &Client, path: &Path, json: bool) -> Result<()> {
    let sandbox: Sandbox = client.exchange(Method::POST, "/v1/imports", streams::upload(path)?).await?;
    show::either(json, &sandbox, |it| show::line(&it.id))
}

pub fn generate_key(json: bool) -> Result<()> {
    let secret = format!("e2b_{}", random_hex::<20>()?);
    let sha256 = hex::encode(Sha256::digest(&secret));
    if !json {
        show::notice(&format!("declare it with sha256 = \"{sha256}\""));
    }
    show::either(json, &serde_json::json!({"secret": secret, "sha256": sha256}), |_| show::line(&secret))
}
