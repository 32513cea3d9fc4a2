//! `run` and `exec`: passing a command's streams, signals and exit status through.

use crate::client::{Body, Client};
use crate::show;
use anyhow::{Context, Result, bail};
use brood_proto::api::{self, Exit, Signal, Started};
use brood_proto::stream;
use bytes::{Buf, BytesMut};
use http_body_util::BodyExt;
use hyper::Method;
use serde::Serialize;
use std::io::{self, BufReader};
use tokio::signal::unix::{SignalKind, signal};

/// Returns the exit status. `announce` prints the sandbox's id.
pub async fn attach(
    client: &Client,
    path: &str,
    request: &impl Serialize,
    stdin: bool,
    announce: bool,
) -> Result<u8> {
    let mut body = client.send(Method::POST, path, stream::MEDIA_TYPE, Body::json(request)?).await?;
    let mut buffer = BytesMut::new();
    loop {
        while let Some((kind, payload)) = stream::decode(&buffer) {
            match kind {
                stream::STARTED => {
                    let Started { sandbox, command } = serde_json::from_slice(payload)?;
                    if path == "/v1/run" {
                        show::warning(&sandbox);
                    }
                    if announce {
                        show::notice(&format!("sandbox {}", sandbox.id));
                    }
                    let route = format!("/v1/sandboxes/{}/commands/{command}", sandbox.id);
                    start_helpers(client.clone(), route, stdin)?;
                }
                stream::STDOUT => show::pass_on(io::stdout(), payload)?,
                stream::STDERR => show::pass_on(io::stderr(), payload)?,
                stream::EXIT => {
                    let Exit { code, message, .. } = serde_json::from_slice(payload)?;
                    message.as_deref().map(show::notice);
                    return Ok(code);
                }
                stream::ERROR => return Err(serde_json::from_slice::<api::Error>(payload)?.into()),
                _ => {}
            }
            buffer.advance(stream::HEADER + payload.len());
        }
        let Some(Ok(frame)) = body.frame().await else {
            bail!("the daemon hung up during the command; see `journalctl -u brood`");
        };
        buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
    }
}

/// Stdin and signals have a thread of their own, because ours blocks while our reader is slow.
fn start_helpers(client: Client, route: String, stdin: bool) -> Result<()> {
    let runtime = crate::runtime()?;
    let helpers = async move {
        tokio::select! {
            status = forward_signals(&client, &route) => status,
            Err(error) = send_stdin(&client, &route), if stdin => Err(error),
        }
    };
    std::thread::Builder::new().spawn(move || {
        let status = runtime.block_on(helpers).unwrap_or_else(|error| crate::complain(&error));
        std::process::exit(status.into())
    })?;
    Ok(())
}

/// Only a failure to read our own stdin counts. The command may well end before it has read it all,
/// and what else can go wrong shows on the output stream.
async fn send_stdin(client: &Client, route: &str) -> Result<()> {
    let body =
        Body::streamed(|out| io::copy(&mut BufReader::with_capacity(64 << 10, io::stdin()), out).map(drop));
    match client.send(Method::POST, &format!("{route}/stdin"), "*/*", body).await {
        Err(error) if error.downcast_ref::<hyper::Error>().is_some_and(hyper::Error::is_user) => {
            Err(error).context("cannot read standard input")
        }
        _ => Ok(()),
    }
}

/// The first signal goes to the command. At the second we leave, which kills it.
async fn forward_signals(client: &Client, route: &str) -> Result<u8> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut next = async || -> u8 {
        tokio::select! {
            _ = interrupt.recv() => 2,
            _ = terminate.recv() => 15,
        }
    };
    let body = Body::json(&Signal { signal: next().await.into() })?;
    let (client, route) = (client.clone(), route.to_owned());
    // The command may have ended meanwhile.
    tokio::spawn(async move {
        client.send(Method::POST, &format!("{route}/signal"), "*/*", body).await.map(drop)
    });
    Ok(128 + next().await)
}
