//! Templates that are more like users' own: a larger one, one with a server, and the code interpreter.

use crate::bench::Bench;
use crate::brood::{self, Brood};
use crate::latency::{PeerStart, TRUE, peer_runs};
use crate::peer::{Peer, Vm};
use crate::report::{Figure, Row};
use anyhow::{Result, ensure};
use brood_api::{CellOutcome, INTERPRETER_TEMPLATE, Source};
use serde_json::json;

const SERVER: &[&str] = &["python3", "-m", "http.server", "--bind", "127.0.0.1", "8000"];
const SERVER_LISTENS: &[&str] =
    &["python3", "-c", "import socket; socket.create_connection(('127.0.0.1', 8000))"];

const SUM_A_COLUMN: &str = "import pandas; print(pandas.DataFrame({'n': range(1000)})['n'].sum())";
const THE_SUM: &str = "499500\n";

/// The size that E2B gives its templates.
pub fn e2b_size(bench: &Bench) -> Result<Vec<Row>> {
    let brood = bench.brood.variant("1gib", json!({"vcpus": 2, "memory_mib": 1024}))?;
    let peer = bench.peer_like(&brood, |_| Ok(()))?;
    hot_and_restore(bench, "1gib", &brood, peer.as_ref())
}

pub fn startup(bench: &Bench) -> Result<Vec<Row>> {
    let brood =
        bench.brood.variant("startup", json!({"startup": {"command": SERVER, "ready": SERVER_LISTENS}}))?;
    let peer = bench.peer_like(&brood, start_server)?;
    if let Some(peer) = &peer {
        // As brood does, check that the server has outlived the snapshot.
        peer.running(0, SERVER_LISTENS)?;
    }
    hot_and_restore(bench, "startup", &brood, peer.as_ref())
}

fn start_server(vm: &mut Vm) -> Result<()> {
    // The peer's snapshot resets the agent's connection, which would kill a command that still ran.
    let in_background = ["/bin/sh", "-c", r#""$@" >/dev/null 2>&1 &"#, "sh"];
    let until_it_succeeds = ["/bin/sh", "-c", r#"until "$@" 2>/dev/null; do sleep 0.1; done"#, "sh"];
    vm.run(&[&in_background, SERVER].concat())?;
    vm.run(&[&until_it_succeeds, SERVER_LISTENS].concat())?;
    Ok(())
}

/// Like the rows `hot` and `restore`.
fn hot_and_restore(bench: &Bench, suffix: &str, brood: &Brood, peer: Option<&Peer>) -> Result<Vec<Row>> {
    let samples = bench.samples();
    let mut rows = Vec::new();
    for (rung, start) in [(Source::Hot, PeerStart::SpawnAndRestore), (Source::Restore, PeerStart::Restore)] {
        let ours = brood.runs(rung, TRUE, samples)?;
        brood.resize(0, 0)?;
        let theirs = peer.map(|peer| peer_runs(peer, start, TRUE, samples)).transpose()?;
        rows.push(Row::new(format!("{rung}_{suffix}"), "ms", ours).beside(theirs));
    }
    Ok(rows)
}

/// A cell in a new sandbox, against the same code as a script.
pub fn run_code(bench: &Bench) -> Result<Vec<Row>> {
    if !brood::has_template(INTERPRETER_TEMPLATE)? {
        println!("skipped: run_code, since the host has no template {INTERPRETER_TEMPLATE}");
        return Ok(Vec::new());
    }
    bench.brood.resize(0, 0)?;
    let brood = Brood::new(INTERPRETER_TEMPLATE)?;
    brood.resize(1, 0)?;
    let request = json!({
        "sandbox": {"template": INTERPRETER_TEMPLATE, "source": Source::Hot},
        "cell": {"code": SUM_A_COLUMN},
    });
    let ours = Figure::sample(bench.samples(), || {
        brood.settle()?;
        let (answer, ms) = brood::timed("POST", "/v1/code", &request)?;
        let outcome: CellOutcome = serde_json::from_value(answer)?;
        ensure!(outcome.stdout == THE_SUM, "the cell gave {outcome:?}");
        Ok(ms)
    })?;
    brood.resize(0, 0)?;

    let script = ["python3", "-c", SUM_A_COLUMN];
    let peer = bench.peer_like(&brood, read_pandas)?;
    let theirs = peer.map(|peer| peer_runs(&peer, PeerStart::SpawnAndRestore, &script, bench.few_samples()));
    Ok(vec![Row::new("run_code", "ms", ours).beside(theirs.transpose()?).within(0.05)])
}

/// The peer's snapshot then has all of the script's files in its page cache.
fn read_pandas(vm: &mut Vm) -> Result<()> {
    let output = vm.run(&["python3", "-c", SUM_A_COLUMN])?;
    ensure!(output == THE_SUM, "the script printed {output:?}");
    Ok(())
}
