//! The hot request, as other clients make it.

use crate::bench::Bench;
use crate::brood;
use crate::http::milliseconds_since;
use crate::report::{Figure, Row};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::process::{Command, Stdio};
use std::time::Instant;

const KEY: &str = "brood-bench";

pub fn cli(bench: &Bench) -> Result<Vec<Row>> {
    let arguments = ["run", &bench.brood.template.name, "--", "true"];
    bench.brood.resize(1, 0)?;
    let figure = Figure::sample(bench.samples(), || {
        bench.brood.settle()?;
        let began = Instant::now();
        let status = Command::new("brood").args(arguments).stdin(Stdio::null()).status()?;
        ensure!(status.success(), "brood run failed");
        Ok(milliseconds_since(began))
    })?;
    Ok(vec![Row::new("cli", "ms", figure)])
}

/// The second row is the part of the first that the SDK's own process computes.
pub fn e2b_sdk(bench: &Bench) -> Result<Vec<Row>> {
    if !has_sdk() {
        println!("skipped: the E2B SDK, which python3 does not find");
        return Ok(Vec::new());
    }
    bench.brood.resize(1, 0)?;
    let key = brood::call("POST", "/v1/keys", &json!({"name": KEY}))?;
    let samples = run_sdk(bench, key["secret"].as_str().context("the key has no secret")?);
    brood::call("DELETE", &format!("/v1/keys/{KEY}"), &Value::Null)?;
    let (whole, client) = samples?.into_iter().unzip();
    Ok(vec![
        Row::new("e2b_sdk", "ms", Figure::of(whole)).at_most(22.0),
        Row::new("e2b_sdk_client", "ms", Figure::of(client)),
    ])
}

fn has_sdk() -> bool {
    let check = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('e2b'))";
    Command::new("python3").args(["-c", check]).status().is_ok_and(|status| status.success())
}

fn run_sdk(bench: &Bench, secret: &str) -> Result<Vec<(f64, f64)>> {
    let output = Command::new("python3")
        .args(["-c", include_str!("sdk.py"), &bench.brood.template.name, &bench.samples().to_string()])
        .env("E2B_API_URL", &bench.options.url)
        .env("E2B_SANDBOX_URL", &bench.options.url)
        .env("E2B_API_KEY", secret)
        .output()?;
    ensure!(output.status.success(), "the E2B SDK failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}
