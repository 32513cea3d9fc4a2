//! The real daemon, on a thread that stands for its process.
//!
//! A process that exits runs no destructors, but a thread has to. So the daemon reaches its folders through a link, and
//! its machine through a platform of its own. Both are taken away at the moment at which the process would be gone.

use super::fake::{FakePlatform, Machine};
use super::waiting::{PATIENCE, until};
use brood_core::host::bulk::BulkThreads;
use brood_daemon::server::{self, Daemon, Listener};
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

pub struct Folders {
    /// It holds `config.toml`, `state` and `workers`.
    pub real: PathBuf,
    /// While a daemon runs, this leads to `real`.
    pub link: PathBuf,
}

pub enum Signal {
    Reload,
    Terminate,
    Kill,
}

/// A bulk thread stands still for as long as this exists.
pub struct Hold {
    _release: mpsc::Sender<()>,
}

impl Hold {
    fn of(bulk: &BulkThreads) -> Self {
        let (_release, released) = mpsc::channel();
        let (begin, begun) = mpsc::channel();
        let standing = bulk.pick().unwrap().spawn(async move {
            begin.send(()).unwrap();
            let _ = released.recv();
        });
        begun.recv_timeout(PATIENCE).unwrap();
        standing.detach();
        Self { _release }
    }
}

pub struct RunningDaemon {
    bulk: BulkThreads,
    signals: UnboundedSender<Signal>,
    /// The daemon sends one when it has started, and one after each reload.
    notices: mpsc::Receiver<()>,
    thread: JoinHandle<()>,
    state_dir: PathBuf,
}

impl RunningDaemon {
    /// Each socket comes with its `FileDescriptorName=`.
    pub fn start(folders: Folders, sockets: Vec<(OwnedFd, &'static str)>, machine: Arc<Machine>) -> Self {
        let (signals, inbox) = unbounded_channel();
        let (notify, notices) = mpsc::channel();
        let state_dir = folders.real.join("state");
        let bulk = BulkThreads::start(1).unwrap();
        let its_bulk = bulk.clone();
        let thread = std::thread::spawn(move || {
            std::os::unix::fs::symlink(&folders.real, &folders.link).unwrap();
            let platform = FakePlatform::new(machine);
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async {
                let config = folders.link.join("config.toml");
                let daemon = Daemon::start(&config, its_bulk.clone(), |_| platform.clone()).await.unwrap();
                serve(&daemon, sockets, inbox, notify).await;
                platform.cut_off();
                fs::remove_file(&folders.link).unwrap();
                // Closing the database would complete this file, which an exit does not.
                fs::copy(folders.real.join("state/state.db"), folders.real.join("state.db.at-exit")).unwrap();
            });
            // The destructors of the core's tasks leave messages for workers, which a bulk thread must not send.
            let _held = Hold::of(&its_bulk);
            drop(runtime);
        });
        notices.recv_timeout(PATIENCE).expect("the daemon did not start");
        Self { bulk, signals, notices, thread, state_dir }
    }

    pub fn hold_bulk_thread(&self) -> Hold {
        Hold::of(&self.bulk)
    }

    pub fn reload(&self) {
        self.signals.send(Signal::Reload).unwrap();
        self.notices.recv_timeout(PATIENCE).unwrap();
    }

    /// Returns once another daemon could start.
    pub fn end(self, signal: Signal) {
        self.signals.send(signal).unwrap();
        self.thread.join().unwrap();
        // The database closes on a thread of its own.
        until(|| !is_open(&self.state_dir.join("state.db")));
        // A program that another test is starting has a copy of each descriptor for a moment, and with it the lock.
        let folder = File::open(&self.state_dir).unwrap();
        until(|| folder.try_lock().is_ok());
        folder.unlock().unwrap();
    }
}

async fn serve(
    daemon: &Arc<Daemon>,
    sockets: Vec<(OwnedFd, &str)>,
    mut signals: UnboundedReceiver<Signal>,
    notify: mpsc::Sender<()>,
) {
    let listeners = sockets.into_iter().map(|(socket, name)| Listener::new(socket, name).unwrap()).collect();
    let serving = tokio::spawn(server::serve(listeners, daemon.clone()));
    loop {
        let _ = notify.send(());
        match signals.recv().await {
            Some(Signal::Reload) => daemon.reload().await,
            Some(Signal::Terminate) => return daemon.stop(serving).await,
            Some(Signal::Kill) | None => return,
        }
    }
}

fn is_open(path: &Path) -> bool {
    let mut descriptors = fs::read_dir("/proc/self/fd").unwrap().flatten();
    descriptors.any(|descriptor| fs::read_link(descriptor.path()).is_ok_and(|target| target == path))
}
