//! Figures that have no target.

use crate::bench::Bench;
use crate::brood::{self, Kept, succeeded, timed};
use crate::host;
use crate::http::{self, milliseconds};
use crate::latency::{PYTHON, TRUE};
use crate::report::{Figure, Row};
use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const KEY: &str = "brood-bench";
const CLIENTS: u8 = 4;
const RUNS_OF_EACH: u8 = 50;

/// The hot request, as other clients make it.
pub fn clients(bench: &Bench, url: &str) -> Result<Vec<Row>> {
    let template = &bench.brood.template.name;
    bench.brood.resize(1, 0)?;
    let through_cli = |_| {
        bench.brood.settle()?;
        let began = Instant::now();
        let status =
            Command::new("brood").args(["run", template, "--", "true"]).stdin(Stdio::null()).status()?;
        ensure!(status.success(), "brood run failed");
        Ok(milliseconds(began, Instant::now()))
    };
    let mut rows =
        vec![Row::new("cli", "ms", Figure::of((0..bench.samples).map(through_cli).collect::<Result<_>>()?))];

    let has_sdk = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('e2b'))";
    if !Command::new("python3").args(["-c", has_sdk]).status().is_ok_and(|it| it.success()) {
        println!("skipped: the E2B SDK, which python3 does not find");
        return Ok(rows);
    }
    let key = brood::call("POST", "/v1/keys", &json!({"name": KEY}))?;
    let output = Command::new("python3")
        .args(["-c", include_str!("sdk.py"), template, &bench.samples.to_string()])
        .envs([
            ("E2B_API_URL", url),
            ("E2B_SANDBOX_URL", url),
            ("E2B_API_KEY", key["secret"].as_str().context("no key")?),
        ])
        .output();
    brood::call("DELETE", &format!("/v1/keys/{KEY}"), &Value::Null)?;
    let output = output?;
    ensure!(output.status.success(), "the E2B SDK failed: {}", String::from_utf8_lossy(&output.stderr));
    let times = String::from_utf8(output.stdout)?.lines().map(str::parse).collect::<Result<_, _>>()?;
    rows.push(Row::new("e2b_sdk", "ms", Figure::of(times)));
    Ok(rows)
}

pub fn lifecycle(bench: &Bench) -> Result<Vec<Row>> {
    bench.brood.resize(CLIENTS.into(), 0)?;
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..bench.few_samples() {
        let sandbox = bench.brood.keep(None, PYTHON)?;
        bench.brood.settle()?;
        for (times, route) in times.iter_mut().zip(["/fork", "/pause", "/resume"]) {
            let (answer, ms) = timed("POST", &sandbox.route(route), &json!({}))?;
            times.push(ms);
            drop(serde_json::from_value(answer[0].clone()).map(Kept));
            host::rest();
        }
    }
    let rows = ["fork", "pause", "resume"]
        .into_iter()
        .zip(times)
        .map(|(key, it)| Row::new(key, "ms", Figure::of(it)));
    Ok(rows.chain([Row::new("sustained", "1/s", sustained(bench)?)]).collect())
}

/// Runs a second, up to when the pool is full again.
fn sustained(bench: &Bench) -> Result<f64> {
    bench.brood.settle()?;
    let order = &bench.brood.order(None, TRUE);
    let began = Instant::now();
    let client = || {
        let socket = brood::connect()?;
        (0..RUNS_OF_EACH)
            .try_for_each(|_| succeeded(http::call(&socket, "POST", "/v1/run", order)?.0).map(drop))
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..CLIENTS).map(|_| scope.spawn(client)));
        threads.into_iter().try_for_each(|it| it.join().map_err(|_| anyhow!("a thread panicked"))?)
    })?;
    while !bench.brood.is_full()? {
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(f64::from(CLIENTS) * f64::from(RUNS_OF_EACH) / began.elapsed().as_secs_f64())
}
