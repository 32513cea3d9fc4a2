//! The queries for sandboxes' metrics, and their samples.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// Both ends are in seconds since 1970.
#[derive(Deserialize)]
pub struct Range {
    pub start: Option<u64>,
    pub end: Option<u64>,
}

#[derive(Deserialize)]
pub struct Selection {
    /// With commas between them.
    pub sandbox_ids: String,
}

/// Each sandbox's latest [`Sample`], by its id. Those of other hosts pass through unread.
#[derive(Default, Serialize, Deserialize)]
pub struct Latest {
    pub sandboxes: BTreeMap<String, serde_json::Value>,
}

/// All sizes are in bytes.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    pub timestamp: String,
    pub timestamp_unix: u64,
    pub cpu_count: u8,
    pub cpu_used_pct: f64,
    pub mem_total: u64,
    pub mem_used: u64,
    pub mem_cache: u64,
    pub disk_total: u64,
    pub disk_used: u64,
}

#[test]
fn a_sample_has_its_sizes_as_numbers() {
    use serde_json::json;

    let sample = Sample {
        timestamp: "1970-01-01T00:00:09Z".into(),
        timestamp_unix: 9,
        cpu_count: 2,
        cpu_used_pct: 12.5,
        mem_total: 30,
        mem_used: 20,
        mem_cache: 10,
        disk_total: 1 << 33,
        disk_used: 40,
    };
    let expected = json!({
        "timestamp": "1970-01-01T00:00:09Z", "timestampUnix": 9, "cpuCount": 2, "cpuUsedPct": 12.5,
        "memTotal": 30, "memUsed": 20, "memCache": 10, "diskTotal": 8_589_934_592_u64, "diskUsed": 40,
    });
    assert_eq!(json!(sample), expected);
}
