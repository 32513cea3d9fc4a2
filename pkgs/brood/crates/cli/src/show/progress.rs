//! How far a build is, on a terminal.

use super::{inert, short};
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::time::Duration;

/// It leaves nothing on the screen when it is dropped.
pub struct BuildProgress {
    bars: MultiProgress,
    status: Option<ProgressBar>,
    layers: BTreeMap<String, ProgressBar>,
}

impl Default for BuildProgress {
    fn default() -> Self {
        let target = if io::stderr().is_terminal() {
            ProgressDrawTarget::stderr()
        } else {
            ProgressDrawTarget::hidden()
        };
        Self { bars: MultiProgress::with_draw_target(target), status: None, layers: BTreeMap::new() }
    }
}

impl BuildProgress {
    pub fn status(&mut self, text: &str) {
        if self.bars.is_hidden() {
            return;
        }
        let status = self.status.get_or_insert_with(|| {
            let status = self.bars.insert(0, bar("{spinner} {wide_msg}"));
            status.enable_steady_tick(Duration::from_millis(100));
            status
        });
        status.set_message(inert(text));
    }

    /// Only layers that are on their way have a bar, since an image can have more than a screen has lines.
    pub fn layer(&mut self, digest: String, bytes: u64, size: u64) {
        if bytes >= size {
            if let Some(layer) = self.layers.remove(&digest) {
                layer.finish_and_clear();
                self.bars.remove(&layer);
            }
            return;
        }
        let layer = self.layers.entry(digest).or_insert_with_key(|digest| {
            let layer = bar("{prefix} {wide_bar} {bytes:>11}/{total_bytes:11}");
            self.bars.add(layer.with_prefix(inert(&short(digest))))
        });
        layer.set_length(size);
        layer.set_position(bytes);
    }
}

impl Drop for BuildProgress {
    fn drop(&mut self) {
        self.status.iter().chain(self.layers.values()).for_each(ProgressBar::finish_and_clear);
        let _ = self.bars.clear();
    }
}

fn bar(template: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    ProgressBar::hidden().with_style(style).with_finish(ProgressFinish::AndClear)
}
