//! Getting hold of workers: new ones from the zygote, and those that an earlier daemon left.
//!
//! Each has the files `ID.sock` and `ID.end` in the workers' folder, `ID.lease` once a client may know of
//! it, and on NixOS a GC root for the release that it runs. They go with the last hold on its claim.

mod connection;
mod handle;
mod output;

pub use connection::Ending;
pub use handle::{Line, Visit, Worker};
pub use output::{Following, Progress, Running};

use crate::label::Record;
use crate::network::Net;
use crate::settings::Live;
use crate::zygote::{self, Urgency, Zygote};
use anyhow::{Context, Result};
use brood_api::EndCause;
use brood_api::limits::MAX_CONSOLE_KIB;
use brood_wire::end::parse_end_record;
use brood_wire::worker::Call;
use brood_wire::zygote::{Shape, Spawn};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use tokio::net::UnixStream;

/// A reason and the longest console fit.
const MAX_RECORD: u64 = (MAX_CONSOLE_KIB as u64 + 16) << 10;

pub struct Workers {
    pub zygote: Zygote,
    pub net: Net,
    settings: Live,
    host_id: String,
}

/// A claim on a worker, which may be yet to be born. Dropping it kills the worker and removes its
/// files, so that no failed or cancelled path leaves either behind.
pub struct Claim {
    id: String,
    socket: PathBuf,
    record: PathBuf,
    lease: PathBuf,
    gc_root: PathBuf,
    zygote: Zygote,
}

impl Workers {
    pub fn new(settings: Live, host_id: &str) -> Self {
        Self {
            zygote: Zygote::new(settings.clone()),
            net: Net(settings.clone()),
            settings,
            host_id: host_id.into(),
        }
    }

    pub fn claim(&self, id: &str) -> Claim {
        let config = &self.settings.now().config;
        let [socket, record, lease] =
            ["sock", "end", "lease"].map(|kind| config.workers_dir.join(format!("{id}.{kind}")));
        Claim {
            id: id.into(),
            socket,
            record,
            lease,
            gc_root: config.gc_roots_dir.join(id),
            zygote: self.zygote.clone(),
        }
    }

    /// The ids that have files. GC roots, unlike the others, outlast a reboot.
    pub fn ids_on_file(&self) -> Result<BTreeSet<String>> {
        let config = &self.settings.now().config;
        let entries = fs::read_dir(&config.workers_dir)?
            .chain(fs::read_dir(&config.gc_roots_dir).into_iter().flatten());
        let stem =
            |entry: fs::DirEntry| entry.path().file_stem().unwrap_or_default().to_string_lossy().into();
        Ok(entries.map(|entry| entry.map(stem)).collect::<Result<_, _>>()?)
    }

    /// What `Worker::note_lease` wrote, if it was whole.
    pub fn lease_on_file(&self, id: &str) -> Option<Record> {
        let path = self.settings.now().config.workers_dir.join(format!("{id}.lease"));
        Record::decode(&fs::read(path).ok()?).ok()
    }

    pub fn new_id(&self) -> String {
        format!("{}{}", self.host_id, crate::random_hex::<7>())
    }

    /// Returns as soon as the worker is forked. Its id becomes its sandbox's.
    pub async fn spawn(&self, shape: Shape, urgency: Urgency) -> Result<Worker> {
        zygote::outlasting_restarts(|| self.spawn_once(self.new_id(), shape, urgency)).await
    }

    /// For a paused sandbox, whose last worker may still be on its way out.
    pub async fn spawn_again(&self, id: &str, shape: Shape) -> Result<Worker> {
        zygote::outlasting_restarts(|| async {
            while self.zygote.list().await?.iter().any(|(living, _)| living == id) {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
            self.spawn_once(id.into(), shape, Urgency::Request).await
        })
        .await
    }

    async fn spawn_once(&self, id: String, shape: Shape, urgency: Urgency) -> Result<Worker> {
        let claim = self.claim(&id);
        let listener = UnixListener::bind(&claim.socket)
            .with_context(|| format!("cannot bind {}", claim.socket.display()))?;
        if let Some(release) = &self.settings.now().config.gc_root {
            std::os::unix::fs::symlink(release, &claim.gc_root)
                .with_context(|| format!("cannot make the GC root {}", claim.gc_root.display()))?;
        }
        let record = File::create_new(&claim.record)?;
        let stream = UnixStream::connect(&claim.socket).await?;
        let spawn = Spawn {
            id: claim.id.clone(),
            shape,
            placement: self.settings.now().topology.place(shape),
            logs_writes: urgency == Urgency::Recording,
        };
        let forked = self.zygote.spawn(spawn, [listener.into(), record.into()], urgency);
        let (forked, attached) = tokio::join!(forked, self.net.attach(&id));
        let ((pid, pidfd), (interface, tap)) = (forked?, attached?);
        let worker = Worker::new(claim, pid, crate::watch_readable(pidfd)?, stream, Some(interface));
        worker.tell(Call::Plug(interface), vec![tap.into()]);
        // The zygote is of our release, so its worker knows the call.
        let reserve_mib = self.settings.now().config.disk_reserve_mib;
        worker.tell(Call::KeepFree(u64::from(reserve_mib) << 20), Vec::new());
        Ok(worker)
    }

    /// Gives the claim back if the worker has just ended.
    pub async fn adopt(&self, id: &str, pid: u32) -> Result<Worker, Claim> {
        let claim = self.claim(id);
        let pidfd =
            i32::try_from(pid).ok().and_then(Pid::from_raw).map(|pid| pidfd_open(pid, PidfdFlags::empty()));
        // Connecting second shows that the pid was still this worker's.
        match (
            pidfd.and_then(|pidfd| crate::watch_readable(pidfd.ok()?).ok()),
            UnixStream::connect(&claim.socket).await,
        ) {
            (Some(pidfd), Ok(stream)) => Ok(Worker::new(claim, pid, pidfd, stream, None)),
            _ => Err(claim),
        }
    }
}

impl Claim {
    /// Why the worker ended, once it has.
    pub fn ending(&self) -> Ending {
        let mut bytes = Vec::new();
        if File::open(&self.record).and_then(|file| file.take(MAX_RECORD).read_to_end(&mut bytes)).is_err() {
            // Only a restart of the host takes the file away.
            return Ending::new(EndCause::HostRestarted, "the host restarted");
        }
        match parse_end_record(&bytes) {
            Some((cause, reason, console)) => {
                Ending { console: console.into(), ..Ending::new(cause.into(), reason) }
            }
            None => Ending::new(EndCause::Killed, "its worker was killed"),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.zygote.kill(&self.id);
        for path in [&self.lease, &self.socket, &self.record, &self.gc_root] {
            let _ = fs::remove_file(path);
        }
    }
}
