//! Exports and backups, between the daemon and a file or a pipe. The path `-` stands for the pipe.

use crate::client::{Body, Client, read_from};
use crate::show;
use crate::signals::{INTERRUPT, Signals, TERMINATE};
use anyhow::{Context, Result, ensure};
use http_body_util::BodyExt;
use hyper::{Method, body::Incoming};
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;

/// Returns the exit status.
pub async fn download(client: &Client, route: &str, path: &Path) -> Result<u8> {
    let ask = || client.send(Method::GET, route, "*/*", Body::empty());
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
    let folder = path.with_file_name(".");
    let draft = tempfile::Builder::new().prefix(".brood-").tempfile_in(&folder).with_context(cannot_write)?;
    tokio::select! {
        poured = async { pour(ask().await?, &draft).await } => poured?,
        signal = signals.next() => return Ok(128 + signal),
    }
    draft.as_file().sync_all().with_context(cannot_write)?;
    draft.persist(path).with_context(cannot_write)?;
    File::open(folder).and_then(|folder| folder.sync_all()).with_context(cannot_write)?;
    Ok(0)
}

async fn pour(mut body: Incoming, out: impl AsFd) -> Result<()> {
    while let Some(frame) = body.frame().await {
        show::pass_on(&out, &frame.context("it broke off before its end")?.into_data().unwrap_or_default())?;
    }
    Ok(())
}

pub fn upload(path: &Path) -> Result<Body> {
    if path == Path::new("-") {
        return Ok(Body::streamed(read_from(io::stdin())));
    }
    let file = File::open(path).with_context(|| format!("cannot read {path:?}"))?;
    Ok(Body::streamed(read_from(file)))
}
