//! The times that have a peer, as pairs of bars. Each pair has its own scale, in which the longer is full.

use crate::report::{Row, short};
use std::fmt::Write;

const LEFT: f64 = 110.0;
const FULL: f64 = 440.0;

pub fn draw(rows: &[Row]) -> String {
    let mut body = String::new();
    let mut y = 36;
    for row in
        rows.iter().filter(|row| row.unit == "ms" && row.key != "hot_vs_floor" && !row.key.contains("growth"))
    {
        let Some(peer) = &row.peer else { continue };
        let times = [row.brood.median(), peer.median()];
        let _ = writeln!(body, r#"<text x="10" y="{}">{}</text>"#, y + 18, row.key);
        for (time, class) in times.into_iter().zip(["brood", "peer"]) {
            let width = FULL * time / times[0].max(times[1]);
            let _ = writeln!(
                body,
                r#"<rect class="{class}" x="{LEFT}" y="{y}" width="{width:.1}" height="13"/><text x="{:.1}" y="{}">{} ms</text>"#,
                LEFT + width + 6.0,
                y + 11,
                short(time),
            );
            y += 15;
        }
        y += 10;
    }
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y}" font-family="sans-serif" font-size="12">
<style>.brood {{ fill: #1f6feb }} .peer {{ fill: #9aa4b0 }}</style>
<rect width="640" height="{y}" fill="#fff"/>
<rect class="brood" x="110" y="10" width="13" height="13"/><text x="128" y="21">brood</text>
<rect class="peer" x="190" y="10" width="13" height="13"/><text x="208" y="21">Firecracker; medians, and shorter is better</text>
{body}</svg>
"##
    )
}
