//! The cost of changing one guest's network policy. That needs no VM, so brood-net's own benchmark measures it.

use crate::bench::Bench;
use crate::report::Row;
use anyhow::{Context, Result};
use serde_json::Value;

/// One change among many guests, against one among few.
pub fn policy(bench: &Bench) -> Result<Vec<Row>> {
    let Some(path) = &bench.options.policy else {
        println!("skipped: policy, whose figures come from --policy");
        return Ok(Vec::new());
    };
    let text = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let figures: Value = serde_json::from_slice(&text)?;
    let figure =
        |key: &str| figures[key].as_f64().with_context(|| format!("{} has no {key}", path.display()));
    Ok(vec![Row::new("policy", "ms", figure("many_ms")?).beside(Some(figure("few_ms")?)).within(2.0)])
}
