//! `brood cp`, by the rules of `docker cp`.

mod archive;
mod download;
mod extract;
#[cfg(test)]
mod tests;
mod upload;

use crate::arguments::CopyOptions;
use crate::client::Client;
use crate::files::Files;
use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{self, IsTerminal};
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
    progress.0.finish_and_clear();
    outcome.with_context(|| format!("cannot copy {} to {}", source.display(), destination.display()))
}

/// A path's folder and its last name. One that ends in `.` or `..`, or is `/`, has no name.
/// `Path` cannot do this, because it overlooks a final `/.`.
fn split(path: &[u8]) -> Option<(&[u8], &[u8])> {
    let path = &path[..=path.iter().rposition(|byte| *byte != b'/')?];
    let (folder, name) =
        path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1));
    (!matches!(name, b"." | b"..")).then_some((if folder.is_empty() { b"." } else { folder }, name))
}

/// What is at the destination's path.
#[derive(Clone, Copy)]
enum Found {
    Nothing,
    Folder,
    File,
}

/// Where the source goes: into a folder that must exist, under a name. With no name, its contents go there.
#[derive(Debug, PartialEq)]
struct Placement<'a> {
    folder: &'a [u8],
    name: Option<&'a [u8]>,
}

fn place<'a>(
    source: &'a [u8],
    is_folder: bool,
    destination: &'a [u8],
    found: Found,
) -> Result<Placement<'a>> {
    match (found, split(destination)) {
        (Found::Folder, _) => {
            Ok(Placement { folder: destination, name: split(source).map(|(_, name)| name) })
        }
        (Found::File, _) if is_folder => bail!("a folder cannot replace a file"),
        (_, Some((folder, name))) if is_folder || !destination.ends_with(b"/") => {
            Ok(Placement { folder, name: Some(name) })
        }
        _ => bail!("the destination folder does not exist"),
    }
}

#[derive(Clone)]
struct Progress(ProgressBar);

impl Progress {
    fn new(quiet: bool) -> Self {
        let bar = if quiet || !io::stderr().is_terminal() {
            ProgressBar::hidden()
        } else {
            ProgressBar::no_length()
        };
        Self(bar.with_style(style("{bytes} {binary_bytes_per_sec}")))
    }

    fn expect(&self, bytes: u64) {
        self.0.set_style(style("{wide_bar} {bytes}/{total_bytes} {binary_bytes_per_sec} {eta}"));
        self.0.set_length(bytes);
    }

    fn advance(&self, bytes: usize) {
        self.0.inc(bytes as u64);
    }

    fn notice(&self, message: &str) {
        self.0.suspend(|| crate::show::notice(message));
    }
}

fn style(template: &'static str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are constants")
}
