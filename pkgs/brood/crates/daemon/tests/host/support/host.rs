//! One test's host: its folders, its sockets, its fake machine and its daemon.

use super::client::{Address, Client};
use super::daemon::{Folders, Hold, RunningDaemon, Signal};
use super::fake::Machine;
use super::image::Image;
use super::tls;
use serde_json::json;
use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once};
use tempfile::TempDir;

/// No healthy worker misses these deadlines, however busy the machine is. The rest does not depend on its cores.
const USUAL_SETTINGS: [&str; 7] = [
    "kernel = '$FOLDER/kernel'",
    "agent = '$FOLDER/agent'",
    "ready_timeout = '10m'",
    "probe_timeout = '10m'",
    "reattach_timeout = '10m'",
    "spawn_budget = 3",
    "spawns_per_pool = 2",
];
const FOLDER_SETTINGS: &str = "
    state_dir = '$FOLDER/state'
    workers_dir = '$FOLDER/workers'
    gc_roots_dir = '$FOLDER/gc-roots'
";

/// It stands for the client of its unix socket too. Dropping it checks that nothing is left over.
pub struct Host {
    pub machine: Arc<Machine>,
    local: Client,
    daemon: Mutex<Option<RunningDaemon>>,
    /// As under systemd, the sockets outlast each daemon.
    unix_socket: UnixListener,
    tcp_socket: TcpListener,
    tls_socket: TcpListener,
    metrics_socket: TcpListener,
    root: TempDir,
}

impl Host {
    /// The host has the template `base`, with no pool.
    pub fn new() -> Self {
        Self::with("")
    }

    /// See [`Self::configure`] for the settings.
    pub fn with(settings: &str) -> Self {
        let host = Self::empty(settings);
        host.build("base", json!({}));
        host
    }

    /// The host is like a new one, and answers [`Self::over_tls`].
    pub fn with_tls() -> Self {
        let host = Self::new();
        fs::write(host.path("tls.pem"), tls::IDENTITY.cert.pem()).unwrap();
        fs::write(host.path("tls.key"), tls::IDENTITY.signing_key.serialize_pem()).unwrap();
        host.reload("tls_certificate = '$FOLDER/tls.pem'\ntls_key = '$FOLDER/tls.key'");
        host
    }

    /// The host has no template.
    pub fn empty(settings: &str) -> Self {
        prepare_process();
        // The daemon's descriptors are found by their real paths.
        let root = tempfile::tempdir_in(std::env::temp_dir().canonicalize().unwrap()).unwrap();
        let socket_path = root.path().join("api.sock");
        let host = Self {
            machine: Machine::new(),
            unix_socket: UnixListener::bind(&socket_path).unwrap(),
            tcp_socket: TcpListener::bind("127.0.0.1:0").unwrap(),
            tls_socket: TcpListener::bind("127.0.0.1:0").unwrap(),
            metrics_socket: TcpListener::bind("127.0.0.1:0").unwrap(),
            local: Client::new(Address::Unix(socket_path)),
            daemon: Mutex::default(),
            root,
        };
        for folder in ["state", "workers", "gc-roots"] {
            fs::create_dir_all(host.path(folder)).unwrap();
        }
        fs::write(host.path("kernel"), "a kernel").unwrap();
        fs::write(host.path("agent"), "an agent").unwrap();
        fs::write(host.path("image.tar"), Image::with_file("base").archive()).unwrap();
        host.configure(settings);
        host.start();
        host
    }

    /// Returns the path of one of the host's files, such as `state/state.db`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("real").join(name)
    }

    pub fn names_in(&self, folder: &str) -> BTreeSet<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
    }

    /// Returns the reference of the image that `base` is built from.
    pub fn image(&self) -> String {
        format!("docker-archive:{}", self.path("image.tar").display())
    }

    /// Returns a client on TCP that has no key.
    pub fn stranger(&self) -> Client {
        Client::new(Address::Tcp(self.tcp_socket.local_addr().unwrap()))
    }

    /// Returns a client with TLS that has no key.
    pub fn over_tls(&self) -> Client {
        Client::new(Address::Tls(self.tls_socket.local_addr().unwrap()))
    }

    /// The daemon's one bulk thread stands still until the result is dropped.
    pub fn hold_bulk_thread(&self) -> Hold {
        self.daemon.lock().unwrap().as_ref().unwrap().hold_bulk_thread()
    }

    pub fn scraper(&self) -> Client {
        Client::new(Address::Tcp(self.metrics_socket.local_addr().unwrap()))
    }

    /// Writes a configuration that differs from the usual one by this TOML. In it, `$FOLDER` is the folder of
    /// [`Self::path`] and `$IMAGE` is [`Self::image`].
    pub fn configure(&self, settings: &str) {
        let key_of = |line: &str| line.split_whitespace().next().map(String::from);
        let is_kept = |usual: &&str| !settings.lines().any(|line| key_of(line) == key_of(usual));
        let usual = USUAL_SETTINGS.into_iter().filter(is_kept).collect::<Vec<_>>().join("\n");
        let text = format!("{usual}{FOLDER_SETTINGS}{settings}")
            .replace("$FOLDER", self.link().to_str().unwrap())
            .replace("$IMAGE", &self.image());
        fs::write(self.path("config.toml"), text).unwrap();
    }

    /// Returns once the daemon has taken or refused the new configuration.
    pub fn reload(&self, settings: &str) {
        self.configure(settings);
        self.daemon.lock().unwrap().as_ref().unwrap().reload();
    }

    pub fn start(&self) {
        let sockets = vec![
            (self.unix_socket.try_clone().unwrap().into(), "api"),
            (self.tcp_socket.try_clone().unwrap().into(), "api"),
            (self.tls_socket.try_clone().unwrap().into(), "tls"),
            (self.metrics_socket.try_clone().unwrap().into(), "metrics"),
        ];
        let folders = Folders { real: self.path(""), link: self.link() };
        let daemon = RunningDaemon::start(folders, sockets, self.machine.clone());
        *self.daemon.lock().unwrap() = Some(daemon);
    }

    /// Afterwards, `state.db.at-exit` is a copy of `state.db` as the daemon left it.
    pub fn stop(&self) {
        self.end_daemon(Signal::Terminate);
    }

    pub fn crash(&self) {
        self.end_daemon(Signal::Kill);
    }

    pub fn restart(&self) {
        self.stop();
        self.start();
    }

    pub fn restart_with(&self, settings: &str) {
        self.configure(settings);
        self.restart();
    }

    /// The daemon and all workers die without warning, and the workers' folder is lost, since it is in memory.
    pub fn reboot(&self) {
        self.crash();
        self.cut_power();
        self.start();
    }

    /// Ends all that outlives the daemon, which has ended already.
    pub fn cut_power(&self) {
        self.machine.power_off();
        fs::remove_dir_all(self.path("workers")).unwrap();
        fs::create_dir(self.path("workers")).unwrap();
    }

    fn end_daemon(&self, signal: Signal) {
        let daemon = self.daemon.lock().unwrap().take();
        daemon.expect("no daemon runs").end(signal);
    }

    fn link(&self) -> PathBuf {
        self.root.path().join("link")
    }
}

impl std::ops::Deref for Host {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.local
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.empty_the_step_cache();
            self.check_nothing_is_left_over();
            self.remove_all_sandboxes();
            self.check_nothing_is_left_over();
            self.crash();
            self.machine.power_off();
        }
    }
}

/// Every test comes here first, by way of its host.
fn prepare_process() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let stand_ins = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/host/support/bin");
        let path = format!("{}:{}", stand_ins.display(), std::env::var("PATH").unwrap());
        // SAFETY: the other tests wait for this `Once` before they run any code that is not Rust, and Rust locks the
        // environment.
        unsafe { std::env::set_var("PATH", path) };

        // The hosts of all tests share this process's descriptors.
        use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();

        tracing_subscriber::fmt().with_test_writer().with_ansi(false).with_target(false).init();
    });
}
