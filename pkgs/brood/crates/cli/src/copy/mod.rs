//! `brood cp`, by the rules of `docker cp`.

mod archive;
mod download;
mod extract;
mod placement;
mod progress;
#[cfg(test)]
mod tests;
mod upload;

use crate::arguments::CopyOptions;
use crate::client::Client;
use crate::files::Files;
use anyhow::{Context, Result, bail};
use progress::Progress;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

#[derive(Debug, PartialEq)]
enum Location<'a> {
    /// A tar on standard input or output.
    Stream,
    Local(&'a Path),
    Guest {
        id: &'a str,
        path: &'a str,
    },
}

impl<'a> Location<'a> {
    fn parse(argument: &'a Path) -> Result<Self> {
        let bytes = argument.as_os_str().as_bytes();
        if bytes == b"-" {
            return Ok(Self::Stream);
        }
        let first_mark = bytes.iter().find(|byte| b":/".contains(byte));
        if first_mark != Some(&b':') || bytes.starts_with(b".") || bytes.starts_with(b":") {
            return Ok(Self::Local(argument));
        }
        let halves = argument.to_str().and_then(|text| text.split_once(':'));
        let (id, path) =
            halves.context("a path in a sandbox must be UTF-8; copy the folder that holds it")?;
        Ok(Self::Guest { id, path: if path.is_empty() { "." } else { path } })
    }
}

pub async fn copy(client: &Client, options: CopyOptions) -> Result<()> {
    let CopyOptions { source, destination, user, quiet } = &options;
    let files = |id| Files { client, id, user: user.as_deref() };
    let progress = Progress::new(*quiet);
    let outcome = match (Location::parse(source)?, Location::parse(destination)?) {
        (Location::Local(from), Location::Guest { id, path }) => {
            upload::path(&files(id), from, path, &progress).await
        }
        (Location::Stream, Location::Guest { id, path }) => upload::stream(&files(id), path, &progress).await,
        (Location::Guest { id, path }, Location::Local(to)) => {
            download::path(&files(id), path, to, &progress).await
        }
        (Location::Guest { id, path }, Location::Stream) => {
            download::stream(&files(id), path, &progress).await
        }
        _ => bail!("exactly one of SRC and DST must be ID:PATH; write a local a:b as ./a:b"),
    };
    progress.finish();
    outcome.with_context(|| format!("cannot copy {} to {}", source.display(), destination.display()))
}
