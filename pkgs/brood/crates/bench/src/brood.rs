//! brood, through its API socket.

use crate::host::{self, Counters};
use crate::http;
use crate::report::Figure;
use anyhow::{Context, Result, bail, ensure};
use brood_api::{Completed, DEFAULT_SOCKET, Pool, Sandbox, Template};
use serde_json::{Value, json};
use std::os::unix::net::UnixStream;

pub struct Brood {
    pub template: Template,
    original_pool: Value,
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

impl Brood {
    pub fn new(name: &str) -> Result<Self> {
        let template = serde_json::from_value(call("GET", &format!("/v1/templates/{name}"), &Value::Null)?)?;
        let mut brood = Self { template, original_pool: Value::Null };
        let [hot, parked] = brood.pool()?.map_or([0; 2], |it| [it.min_hot, it.min_parked]);
        brood.original_pool = json!({"hot": hot, "parked": parked});
        Ok(brood)
    }

    pub fn pool(&self) -> Result<Option<Pool>> {
        let pools: Vec<Pool> = serde_json::from_value(call("GET", "/v1/pools", &Value::Null)?)?;
        Ok(pools.into_iter().find(|pool| pool.template == self.template.name))
    }

    fn set_pool(&self, sizes: &Value) -> Result<()> {
        call("PUT", &format!("/v1/pools/{}", self.template.name), sizes).map(drop)
    }

    pub fn resize(&self, hot: usize, parked: usize) -> Result<()> {
        self.set_pool(&json!({"hot": hot, "parked": parked})).and_then(|()| self.settle())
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
    pub fn order(&self, rung: Option<&str>, argv: &[&str]) -> Value {
        json!({"sandbox": {"template": self.template.name, "source": rung}, "command": {"argv": argv}})
    }

    pub fn keep(&self, rung: Option<&str>, argv: &[&str]) -> Result<Kept> {
        let mut order = self.order(rung, argv);
        order["keep"] = true.into();
        Ok(Kept(succeeded(call("POST", "/v1/run", &order)?)?.sandbox))
    }

    /// Each run has a fresh sandbox from that rung.
    pub fn runs(&self, rung: &str, argv: &[&str], samples: usize) -> Result<Figure> {
        let run = |_| {
            self.settle()?;
            let (answer, ms) = timed("POST", "/v1/run", &self.order(Some(rung), argv))?;
            succeeded(answer).map(|_| ms)
        };
        let times = (0..samples).map(run).collect::<Result<_>>()?;
        // A VM's counters go with it, so they come from one more run, whose sandbox is kept.
        self.settle()?;
        let members = self.pool()?.into_iter().flat_map(|pool| pool.members);
        let before =
            members.map(|it| Ok((it.id, Counters::of(it.worker_pid)?))).collect::<Result<Vec<_>>>()?;
        let kept = self.keep(Some(rung), argv)?;
        let before = before.into_iter().find(|(id, _)| *id == kept.0.id).unwrap_or_default().1;
        Ok(Figure::of(times).with(kept.counters()?.since(before)))
    }
}

impl Drop for Brood {
    fn drop(&mut self) {
        if !self.original_pool.is_null() {
            let _ = self.set_pool(&self.original_pool);
        }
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
