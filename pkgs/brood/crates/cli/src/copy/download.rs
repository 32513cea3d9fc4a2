//! Copying out of a sandbox. The user's words alone choose where things go; nothing that the guest says does.

use super::archive::{self, Attributes, SHRANK, Writer};
use super::extract;
use super::placement::{Found, Placement, place, split};
use super::progress::Progress;
use crate::files::Files;
use crate::show::ReaderLeft;
use crate::signals::{INTERRUPT, Signals, TERMINATE};
use anyhow::{Context, Result, bail, ensure};
use brood_api::FileKind;
use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use rustix::fs::{Mode, OFlags};
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use tokio::sync::mpsc;

/// An answer that has begun has no way to say why it fails.
const BROKE_OFF: &str = "the transfer broke off: a file shrank or cannot be read, or the sandbox has stopped";

pub async fn path(files: &Files<'_>, source: &str, destination: &Path, progress: &Progress) -> Result<()> {
    let about = files.stat(source, false).await?;
    ensure!(about.kind != FileKind::Other, "the source is not a file, a folder or a link");
    let is_folder = about.kind == FileKind::Directory;
    let found = examine(destination)?;
    let Placement { folder, name } =
        place(source.as_bytes(), is_folder, destination.as_os_str().as_bytes(), found)?;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::open(folder, flags, Mode::empty())
        .with_context(|| format!("cannot open the folder {}", archive::quoted(folder)))?;
    let name = name.map(<[u8]>::to_vec);

    let is_file = about.kind == FileKind::File;
    let body = if is_file { files.read(source).await? } else { files.pack(source).await? };
    if is_file {
        progress.expect(about.size);
    }
    // The agent of an earlier release, in a sandbox that was paused or saved then, takes a file that shrank for whole.
    let check = async |received| {
        let is_short = is_file && received < about.size;
        // A file in /sys is always shorter than its size, which never changes.
        ensure!(!is_short || files.stat(source, false).await?.size == about.size, SHRANK);
        Ok(())
    };
    // Dying of a signal could leave a draft behind.
    let signals = Signals::catch(&[INTERRUPT, TERMINATE])?;
    consume(body, signals, progress, check, move |stream| {
        if !is_file {
            return extract::extract(stream, folder.as_fd(), name.as_deref());
        }
        let attributes = Attributes::from_guest(about.mode, about.modified_ms.div_euclid(1000));
        extract::write_file(folder.as_fd(), &name.context("the source is not a folder")?, attributes, stream)
    })
    .await
}

/// An earlier copy may have put a link at the destination, so one is followed only where a slash says so.
fn examine(destination: &Path) -> Result<Found> {
    match destination.symlink_metadata() {
        Ok(about) if about.is_dir() => Ok(Found::Folder),
        Ok(about) if about.is_file() => Ok(Found::File),
        Ok(about) if about.is_symlink() => {
            bail!("the destination is a link; name what it points to, or end it with / if that is a folder")
        }
        Ok(_) => bail!("the destination is a device, pipe or socket; redirect `brood file cat` to it"),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Found::Nothing),
        Err(error) => Err(error.into()),
    }
}

pub async fn stream(files: &Files<'_>, source: &str, progress: &Progress) -> Result<()> {
    ensure!(!io::stdout().is_terminal(), "standard output is a terminal; redirect it");
    let name = split(source.as_bytes()).map_or(&b"."[..], |(_, name)| name).to_vec();
    // Rust's own standard output would look for newlines.
    let out = BufWriter::with_capacity(64 << 10, File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let body = files.pack(source).await?;
    let reader = move |stream: &mut dyn Read| rename(stream, &name, out);
    let outcome = consume(body, Signals::catch(&[])?, progress, async |_| Ok(()), reader).await;
    outcome.map_err(|error| match error.downcast_ref::<io::Error>().map(io::Error::kind) {
        Some(ErrorKind::BrokenPipe) => ReaderLeft.into(),
        _ => error,
    })
}

/// Writes the archive anew, with `name` for its root.
pub fn rename(stream: impl Read, name: &[u8], out: impl Write) -> Result<()> {
    let mut writer = Writer(out);
    archive::read(stream, |mut entry, content| {
        entry.names.insert(0, name.into());
        Ok(writer.add(&entry.names.join(&b'/'), &entry.kind, entry.attributes, content)?)
    })?;
    Ok(writer.finish()?)
}

/// Gives the body to `reader`, on a thread where it may block. One of `signals` fails the body, and then ends us.
/// `check` gets the body's length, and can fail it before the reader sees its end.
async fn consume(
    mut body: Incoming,
    mut signals: Signals,
    progress: &Progress,
    check: impl AsyncFnOnce(u64) -> Result<()>,
    reader: impl FnOnce(&mut dyn Read) -> Result<()> + Send + 'static,
) -> Result<()> {
    let (sender, chunks) = mpsc::channel(4);
    let reading =
        tokio::task::spawn_blocking(move || reader(&mut Received { chunks, current: Some(Bytes::new()) }));
    let pump = async move {
        let mut received = 0;
        loop {
            let next = tokio::select! {
                frame = body.frame() => frame.transpose(),
                () = sender.closed() => return Ok(()),
            };
            // The reader reports this, with the name of the file that it was at.
            let Ok(frame) = next else { return Ok(()) };
            let Some(frame) = frame else { break };
            let chunk = frame.into_data().unwrap_or_default();
            received += chunk.len() as u64;
            progress.advance(chunk.len());
            _ = sender.send(Some(chunk)).await;
        }
        check(received).await?;
        _ = sender.send(None).await;
        anyhow::Ok(())
    };
    let pumped = tokio::select! {
        checked = pump => Ok(checked),
        signal = signals.next() => Err(signal),
    };
    let outcome = reading.await?;
    match pumped {
        Ok(checked) => checked.and(outcome),
        Err(signal) => {
            progress.finish();
            crate::process::exit(Ok(128 + signal))
        }
    }
}

/// It ends at a `None`. A sender that leaves without one has failed.
struct Received {
    chunks: mpsc::Receiver<Option<Bytes>>,
    current: Option<Bytes>,
}

impl Read for Received {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.current.as_ref().is_some_and(Bytes::is_empty) {
            let broken = || io::Error::other(BROKE_OFF);
            self.current = self.chunks.blocking_recv().ok_or_else(broken)?;
        }
        self.current.as_mut().map_or(Ok(0), |chunk| chunk.reader().read(buffer))
    }
}
