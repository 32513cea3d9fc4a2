//! The main times, as pairs of bars. Each pair has its own scale, in which the longer is full.

use crate::report::{Row, short};
use std::fmt::Write;

/// The best case comes first, and then what puts it in proportion.
const KEYS: &[&str] = &[
    "hot",
    "rival_pool",
    "e2b_sdk",
    "run_code",
    "parked",
    "restore",
    "python",
    "unrehearsed",
    "cold",
    "fork",
    "pause",
    "burst_hot",
    "burst_empty",
];
const LEFT: f64 = 110.0;
const FULL: f64 = 440.0;

struct Bar {
    /// The style sheet's name for its colour.
    class: &'static str,
    ms: f64,
}

pub fn draw(rows: &[Row]) -> String {
    let mut body = String::new();
    let mut y = 36;
    for key in KEYS {
        let Some(bars) = bars(rows, key) else { continue };
        let longest = bars.iter().map(|bar| bar.ms).fold(0.0, f64::max);
        let _ = writeln!(body, r#"<text x="10" y="{}">{key}</text>"#, y + 18);
        for Bar { class, ms } in bars {
            let width = FULL * ms / longest;
            let _ = writeln!(
                body,
                r#"<rect class="{class}" x="{LEFT}" y="{y}" width="{width:.1}" height="13"/><text x="{:.1}" y="{}">{} ms</text>"#,
                LEFT + width + 6.0,
                y + 11,
                short(ms),
            );
            y += 15;
        }
        y += 10;
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y}" font-family="sans-serif" font-size="12">
<style>.brood {{ fill: #1f6feb }} .peer {{ fill: #9aa4b0 }} .client {{ fill: #a5c8ff }}</style>
<rect width="640" height="{y}" fill="#fff"/>
<text x="10" y="21">medians</text>
<rect class="brood" x="110" y="10" width="13" height="13"/><text x="128" y="21">brood</text>
<rect class="peer" x="190" y="10" width="13" height="13"/><text x="208" y="21">Firecracker, unjailed</text>
<rect class="client" x="360" y="10" width="13" height="13"/><text x="378" y="21">the SDK's own share</text>
{body}</svg>
"##
    )
}

/// brood's bar, and under it the peer's or the client's share. `None` if the row was not measured.
fn bars(rows: &[Row], key: &str) -> Option<Vec<Bar>> {
    let find = |key: &str| rows.iter().find(|row| row.key == key);
    let row = find(key)?;
    let mut bars = vec![Bar { class: "brood", ms: row.brood.median() }];
    if let Some(peer) = &row.peer {
        bars.push(Bar { class: "peer", ms: peer.median() });
    }
    if let Some(client) = find(&format!("{key}_client")) {
        bars.push(Bar { class: "client", ms: client.brood.median() });
    }
    Some(bars)
}

#[test]
fn the_sdk_has_its_share_in_place_of_a_peer_and_comes_before_the_lower_rungs() {
    let chart = draw(&[
        Row::new("restore", "ms", 5.0).beside(Some(10.0)),
        Row::new("e2b_sdk", "ms", 40.0),
        Row::new("e2b_sdk_client", "ms", 10.0),
    ]);
    assert!(chart.contains(r#"class="client" x="110" y="51" width="110.0""#), "{chart}");
    assert!(chart.contains(r#"class="brood" x="110" y="76" width="220.0""#), "{chart}");
    assert!(!chart.contains(">hot<"));
}
