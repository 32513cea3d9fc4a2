//! The cost of changing one guest's network policy. That needs no VM, so brood-net's own benchmark measures it.

use crate::bench::Bench;
use crate::report::{Figure, Row};
use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// One change among many guests, against one among few.
pub fn policy(bench: &Bench) -> Result<Vec<Row>> {
    let Some(path) = &bench.options.policy else {
        println!("skipped: policy, whose figures come from --policy");
        return Ok(Vec::new());
    };
    let text = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let samples: Value = serde_json::from_slice(&text)?;
    let few = figure(&samples, "few_ms")?;
    let many = figure(&samples, "many_ms")?;
    Ok(vec![Row::new("policy", "ms", many).beside(Some(few)).within(2.0)])
}

fn figure(samples: &Value, key: &str) -> Result<Figure> {
    let times: Vec<f64> =
        serde_json::from_value(samples[key].clone()).with_context(|| format!("{key} is no list of times"))?;
    ensure!(!times.is_empty(), "{key} has no samples");
    Ok(Figure::of(times))
}

#[test]
fn a_figure_is_a_list_with_some_samples() {
    let samples = serde_json::json!({"few_ms": [0.3, 0.1, 0.2], "many_ms": []});
    assert_eq!(figure(&samples, "few_ms").unwrap().median(), 0.2);
    assert!(figure(&samples, "many_ms").is_err());
    assert!(figure(&samples, "other_ms").is_err());
}
