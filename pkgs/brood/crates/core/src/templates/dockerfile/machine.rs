//! The VM in which one step runs, or from which files are read. It is as untrusted as a sandbox.

use crate::error::{Context, Result};
use crate::host::capacity::Promise;
use crate::host::policy;
use crate::refuse;
use crate::state::defaults::{Defaults, Origin};
use crate::state::store::Artifact;
use crate::support::blocking;
use crate::templates::images::Finder;
use crate::templates::progress::BuildProgress;
use crate::vm::execution::exit;
use crate::vm::saving::WRITE_TIMEOUT;
use crate::vm::tasks::GuestTask;
use crate::vm::{CommandEvent, MeasuredVm, Start, Urgency, Worker};
use brood_api::{Command, ErrorCode, Network};
use brood_dockerfile::Run;
use brood_wire::command::{CHUNK, End};
use brood_wire::task::{Placement, Task};
use brood_wire::worker::Call;
use brood_wire::zygote::Shape;
use bytes::{Bytes, BytesMut};
use futures_util::stream;
use std::fs::File;
use std::io::Seek;
use std::path::Path;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Where a step's script goes. That file system does not reach the image.
const SCRIPT: &str = "/dev/brood-script";
/// A boot keeps these if its disk has them. As in Docker, what a step does to them lasts only for that step.
const AGENTS_FILES: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];
/// How much of the end of a step's output its error quotes.
const TAIL: usize = 1024;

/// Dropping it kills the VM.
pub struct Machine {
    worker: Worker,
    disk: File,
    /// These are the defaults of no image: root, in `/`.
    defaults: Defaults,
    _promise: Promise,
    _watched: Arc<MeasuredVm>,
}

impl Machine {
    /// Boots a guest on `root` and a copy of `disk`.
    pub async fn boot(
        finder: &Finder<'_>,
        shape: Shape,
        network: &Network,
        root: &Artifact,
        disk: &Artifact,
    ) -> Result<Self> {
        let launcher = finder.launcher;
        let kernel = finder.job.request.kernel.as_deref();
        let _promise = launcher.host.capacity.admit_snapshot(Some(shape))?;
        let (worker, _) = launcher.blank(shape, Urgency::Refill).await?;
        launcher.workers.network.set_owner_soon(&worker.id, finder.job.caller.owner().as_deref());
        if let limit @ Some(_) = policy::bytes_per_second(network) {
            worker
                .call(Call::Amend { label: String::new(), network_bytes_per_second: limit }, Vec::new())
                .await?;
        }
        let files = &launcher.host.settings.now().boot_files;
        let disk = File::open(&disk.path)?;
        let disk_mib = (disk.metadata()?.len() >> 20).try_into()?;
        let _watched = launcher.builds.watch(&worker, finder.job.caller.tenant(), shape, disk_mib);
        let booted = launcher
            .bring_up(&worker, network, root.open_image()?, Start::Boot { files, kernel, disk })
            .await?;
        let disk = booted.disk.context("a booted guest has a disk")?;
        Ok(Self { worker, disk, defaults: Defaults::of_template(Origin::default()), _promise, _watched })
    }

    async fn start(&self, task: Task) -> Result<GuestTask> {
        GuestTask::start(self.worker.client(), self.defaults.task(task, None)?).await
    }

    pub async fn run(&self, run: &Run, progress: &BuildProgress) -> Result<()> {
        let Run { mut argv, script, env, user, workdir, .. } = run.clone();
        if let Some(script) = script {
            let writing = self.start(Task::Write { path: SCRIPT.into(), mode: Some(0o755) }).await?;
            writing.feed(stream::iter([Ok(Bytes::from(script))])).await?;
            argv = vec![SCRIPT.into()];
        }
        let command = Command { argv, env, user: Some(user), workdir: Some(workdir), ..Command::default() };
        let mut running = self.worker.start(self.defaults.resolve(&command, true)?).await?;
        let mut unsent = [Vec::new(), Vec::new()];
        let mut tail = String::new();
        let end = loop {
            match running.next().await? {
                CommandEvent::Output(stream, chunk) => {
                    let unsent = &mut unsent[stream as usize];
                    unsent.extend(chunk);
                    let text = take_text(unsent);
                    tail.push_str(&text);
                    tail.drain(..tail.ceil_char_boundary(tail.len().saturating_sub(TAIL)));
                    progress.log(&text).await;
                }
                CommandEvent::Ended(End::Exited(0)) => return Ok(()),
                CommandEvent::Ended(end) => break end,
            }
        };
        let advice = if end == End::OutOfMemory { "; raise the build's memory_mib" } else { "" };
        let exit = exit(end);
        let why = exit.message.map(|why| format!(" ({why}{advice})")).unwrap_or_default();
        let wrote = match tail.trim() {
            "" => String::new(),
            text => format!(", and last wrote {text:?}"),
        };
        refuse!(StepFailed, "it ended with status {}{why}{wrote}", exit.code)
    }

    /// Reads files out of the guest as a parcel of up to `most` bytes, into a file with no name.
    pub async fn export(&self, task: Task, most: u64, scratch: &Path) -> Result<File> {
        let mut reading = self.start(task).await?.opened().await?;
        let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(scratch)?);
        let mut length = 0;
        while let Some(chunk) = reading.next().await? {
            length += chunk.len() as u64;
            if length > most {
                refuse!(StepFailed, "the files come to more than their disks hold, as sparse ones can");
            }
            file.write_all(&chunk).await?;
        }
        file.flush().await?;
        Ok(file.into_std().await)
    }

    pub async fn place(&self, placement: Placement, mut parcel: File) -> Result<()> {
        parcel.rewind()?;
        let chunks = stream::try_unfold(tokio::fs::File::from_std(parcel), async |mut file| {
            let mut chunk = BytesMut::with_capacity(CHUNK);
            Ok((file.read_buf(&mut chunk).await? > 0).then(|| (chunk.freeze(), file)))
        });
        self.start(Task::Place(placement)).await?.feed(Box::pin(chunks)).await
    }

    /// Ends the VM, and returns its disk. Once the worker is gone, nobody can write to that.
    pub async fn into_disk(self) -> Result<File> {
        for path in AGENTS_FILES {
            match self.start(Task::Remove { path: path.into(), recursive: true }).await?.finish().await {
                Err(error) if error.code == ErrorCode::NotFound => {}
                removed => removed?,
            }
        }
        let frozen = tokio::time::timeout(WRITE_TIMEOUT, self.worker.call(Call::Freeze, Vec::new()));
        frozen.await.context("writing out its disk took too long")??;
        self.worker.retire("its step is done").await;
        // The host may have lost a write that it had taken.
        blocking(move || {
            self.disk.sync_data()?;
            Ok(self.disk)
        })
        .await
    }
}

/// Takes the text out of `bytes`, and leaves the start of a character that a later chunk may complete.
fn take_text(bytes: &mut Vec<u8>) -> String {
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let kept =
        if str::from_utf8(last).is_err_and(|error| error.error_len().is_none()) { last.len() } else { 0 };
    String::from_utf8_lossy(bytes.drain(..bytes.len() - kept).as_slice()).into()
}

#[test]
fn a_character_that_chunks_split_arrives_whole() {
    let bytes = [b"\xff", "é€".as_bytes()].concat();
    let mut unsent = Vec::new();
    let texts = bytes.iter().map(|byte| {
        unsent.push(*byte);
        take_text(&mut unsent)
    });
    assert_eq!(texts.collect::<Vec<_>>(), ["\u{fffd}", "", "é", "", "", "€"]);
}
