//! Draining a host, moving sandboxes between hosts, and making keys for all of them.

use crate::client::{Body, Client, code_of, random_hex, read_from, sandbox_route};
use crate::show;
use crate::signals::{INTERRUPT, Signals, TERMINATE};
use anyhow::{Context, Result, ensure};
use brood_proto::api::{Drain, Drained, ErrorCode, LeftBehind, Sandbox, Undrained};
use http_body_util::BodyExt;
use hyper::{Method, body::Incoming};
use sha2::{Digest, Sha256};
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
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
    let route = sandbox_route(id) + "/export";
    let ask = || client.send(Method::GET, &route, "*/*", Body::empty());
    if path == Path::new("-") {
        ensure!(!io::stdout().is_terminal(), "standard output is a terminal; redirect it");
        return pour(ask().await?, io::stdout()).await.map(|()| 0);
    }
    let cannot_write = || format!("cannot write {path:?}");
    ensure!(
        path.metadata().ok().is_none_or(|it| it.is_file()),
        "{path:?} is not a plain file; give - to write to standard output"
    );
    // Only its owner can read it, and it takes the name only once it is whole.
    let mut signals = Signals::catch(&[INTERRUPT, TERMINATE])?;
    let draft = tempfile::Builder::new().prefix(".brood-").tempfile_in(path.with_file_name("."));
    let draft = draft.with_context(cannot_write)?;
    tokio::select! {
        poured = async { pour(ask().await?, &draft).await } => poured?,
        signal = signals.next() => return Ok(128 + signal),
    }
    draft.as_file().sync_all().with_context(cannot_write)?;
    draft.persist(path).with_context(cannot_write).map(|_| 0)
}

async fn pour(mut body: Incoming, out: impl AsFd) -> Result<()> {
    while let Some(frame) = body.frame().await {
        show::pass_on(&out, &frame.context("the export broke off")?.into_data().unwrap_or_default())?;
    }
    Ok(())
}

pub async fn import(client: &Client, path: &Path, json: bool) -> Result<()> {
    let body = match path == Path::new("-") {
        true => Body::streamed(read_from(io::stdin())),
        false => {
            Body::streamed(read_from(File::open(path).with_context(|| format!("cannot read {path:?}"))?))
        }
    };
    let sandbox: Sandbox = client.exchange(Method::POST, "/v1/imports", body).await?;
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
