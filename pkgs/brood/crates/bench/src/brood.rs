//! brood, through its API socket.

use crate::host::{self, Counters};
use crate::http;
use crate::report::Figure;
use anyhow::{Context, Result, bail, ensure};
use brood_api::{Built, Completed, DEFAULT_SOCKET, Pool, Sandbox, Source, Template};
use serde_json::{Value, json};
use std::os::unix::net::UnixStream;

/// One template and its pool. Dropping it undoes what the benchmark did to them.
pub struct Brood {
    pub template: Template,
    undo: Undo,
}

enum Undo {
    ResizePool { hot: u32, parked: u32 },
    RemoveTemplate,
}

/// It is deleted when it is dropped.
pub struct Kept(pub Sandbox);

pub fn connect() -> Result<UnixStream> {
    UnixStream::connect(DEFAULT_SOCKET).with_context(|| format!("cannot reach {DEFAULT_SOCKET}"))
}

pub fn timed(method: &str, path: &str, body: &Value) -> Result<(Value, f64)> {
    let socket = connect()?;
    // The daemon accepts it meanwhile, as it has for a client that keeps its connection.
    std::thread::sleep(std::time::Duration::from_millis(1));
    http::call(&socket, method, path, body)
}

pub fn call(method: &str, path: &str, body: &Value) -> Result<Value> {
    Ok(http::call(&connect()?, method, path, body)?.0)
}

pub fn daemon_pid() -> Result<u32> {
    let show = ["show", "--value", "-p", "MainPID", "brood.service"];
    Ok(String::from_utf8(std::process::Command::new("systemctl").args(show).output()?.stdout)?
        .trim()
        .parse()?)
}

pub fn succeeded(answer: Value) -> Result<Completed> {
    let result: Completed = serde_json::from_value(answer)?;
    ensure!(result.exit.code == 0, "a command failed: {:?}: {}", result.exit, result.stderr);
    Ok(result)
}

pub fn has_template(name: &str) -> Result<bool> {
    let templates: Vec<Template> = serde_json::from_value(call("GET", "/v1/templates", &Value::Null)?)?;
    Ok(templates.iter().any(|template| template.name == name))
}

fn pool_of(template: &str) -> Result<Option<Pool>> {
    let pools: Vec<Pool> = serde_json::from_value(call("GET", "/v1/pools", &Value::Null)?)?;
    Ok(pools.into_iter().find(|pool| pool.template == template))
}

impl Brood {
    pub fn new(name: &str) -> Result<Self> {
        let template = serde_json::from_value(call("GET", &format!("/v1/templates/{name}"), &Value::Null)?)?;
        let (hot, parked) = pool_of(name)?.map_or((0, 0), |pool| (pool.min_hot, pool.min_parked));
        Ok(Self { template, undo: Undo::ResizePool { hot, parked } })
    }

    /// Builds a template like this one, apart from the fields in `changes`. This one's pool is emptied.
    pub fn variant(&self, suffix: &str, changes: Value) -> Result<Self> {
        self.resize(0, 0)?;
        let mut request = json!({
            "name": format!("brood-bench-{}-{suffix}", std::process::id()),
            "image": self.template.image,
            "kernel": self.template.kernel,
            "vcpus": self.template.vcpus,
            "memory_mib": self.template.memory_mib,
            "disk_mib": self.template.disk_mib,
        });
        for (field, value) in changes.as_object().context("the changes are no object")? {
            request[field] = value.clone();
        }
        let built: Built = serde_json::from_value(call("POST", "/v1/templates", &request)?)?;
        Ok(Self { template: built.template, undo: Undo::RemoveTemplate })
    }

    pub fn pool(&self) -> Result<Option<Pool>> {
        pool_of(&self.template.name)
    }

    fn set_pool(&self, sizes: &Value) -> Result<()> {
        call("PUT", &format!("/v1/pools/{}", self.template.name), sizes).map(drop)
    }

    pub fn resize(&self, hot: usize, parked: usize) -> Result<()> {
        self.set_pool(&json!({"hot": hot, "parked": parked}))?;
        self.settle()
    }

    pub fn is_full(&self) -> Result<bool> {
        let pool = self.pool()?.context("the pool has gone")?;
        if let Some(error) = pool.last_error.filter(|_| pool.failures > 0) {
            bail!("the pool cannot fill: {error}");
        }
        Ok((pool.hot, pool.parked) == (pool.target_hot, pool.target_parked))
    }

    /// Waits until the host is idle, with its pool full.
    pub fn settle(&self) -> Result<()> {
        loop {
            let is_full = self.is_full()?;
            host::rest();
            if is_full {
                return Ok(());
            }
        }
    }

    /// With no rung, the highest that is ready.
    pub fn order(&self, rung: Option<Source>, argv: &[&str]) -> Value {
        json!({"sandbox": {"template": self.template.name, "source": rung}, "command": {"argv": argv}})
    }

    /// Of a command in a fresh sandbox.
    pub fn output_of(&self, argv: &[&str]) -> Result<String> {
        Ok(succeeded(call("POST", "/v1/run", &self.order(None, argv))?)?.stdout)
    }

    pub fn keep(&self, rung: Option<Source>, argv: &[&str]) -> Result<Kept> {
        let mut order = self.order(rung, argv);
        order["keep"] = true.into();
        Ok(Kept(succeeded(call("POST", "/v1/run", &order)?)?.sandbox))
    }

    /// Each run has a fresh sandbox from that rung. The pool is left with one member, if the rung needs one.
    pub fn runs(&self, rung: Source, argv: &[&str], samples: usize) -> Result<Figure> {
        match rung {
            Source::Hot => self.resize(1, 0)?,
            Source::Parked => self.resize(0, 1)?,
            Source::Restore | Source::Cold => self.resize(0, 0)?,
        }
        let order = self.order(Some(rung), argv);
        let times = Figure::sample(samples, || {
            let (answer, ms) = timed("POST", "/v1/run", &order)?;
            succeeded(answer)?;
            self.settle()?;
            Ok(ms)
        })?;
        Ok(times.with(self.counters_of_a_run(rung, argv)?))
    }

    /// A VM's counters go with it, so they come from one more run, whose sandbox is kept.
    fn counters_of_a_run(&self, rung: Source, argv: &[&str]) -> Result<Counters> {
        let pool = self.pool()?.context("the pool has gone")?;
        let before = match pool.members.first() {
            Some(member) => Counters::of(member.worker_pid)?,
            None => Counters::default(),
        };
        let sandbox = self.keep(Some(rung), argv)?;
        Ok(sandbox.counters()?.since(before))
    }
}

impl Drop for Brood {
    fn drop(&mut self) {
        let _ = match self.undo {
            Undo::ResizePool { hot, parked } => self.set_pool(&json!({"hot": hot, "parked": parked})),
            Undo::RemoveTemplate => {
                call("DELETE", &format!("/v1/templates/{}", self.template.name), &Value::Null).map(drop)
            }
        };
    }
}

impl Kept {
    pub fn route(&self, rest: &str) -> String {
        format!("/v1/sandboxes/{}{rest}", self.0.id)
    }

    pub fn counters(&self) -> Result<Counters> {
        Counters::of(self.0.worker_pid.context("the sandbox has ended")?)
    }

    /// Its output, and how long it took.
    pub fn run(&self, argv: &[&str]) -> Result<(String, f64)> {
        let (answer, ms) = timed("POST", &self.route("/exec"), &json!({"argv": argv}))?;
        Ok((succeeded(answer)?.stdout, ms))
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let _ = call("DELETE", &self.route(""), &Value::Null);
    }
}
