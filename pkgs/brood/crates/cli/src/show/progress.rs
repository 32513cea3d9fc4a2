//! How far a build is: its steps and their output, with bars on a terminal and reminders elsewhere.

use super::log::Log;
use super::output::pass_on;
use super::reminders::Reminders;
use super::text::{inert, line, short};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use std::collections::BTreeMap;
use std::io::{self, IsTerminal};
use std::time::Duration;

/// It leaves no bar on the screen when it is dropped.
pub struct BuildProgress {
    bars: MultiProgress,
    status: Option<ProgressBar>,
    layers: BTreeMap<String, ProgressBar>,
    /// Only for a terminal. A file or a pipe gets the output as it is.
    log: Option<Log>,
    /// Only for a file or a pipe.
    reminders: Option<Reminders>,
    /// Whether the output stopped within a line.
    mid_line: bool,
}

impl Default for BuildProgress {
    fn default() -> Self {
        let log = io::stderr().is_terminal().then(Log::default);
        let target = if log.is_some() { ProgressDrawTarget::stderr() } else { ProgressDrawTarget::hidden() };
        Self {
            bars: MultiProgress::with_draw_target(target),
            status: None,
            layers: BTreeMap::new(),
            reminders: log.is_none().then(Reminders::start),
            log,
            mid_line: false,
        }
    }
}

impl BuildProgress {
    pub fn status(&mut self, text: &str) {
        self.remind_of(text);
        if !self.bars.is_hidden() {
            self.spinner("{spinner} {wide_msg}").set_message(inert(text));
        }
    }

    fn remind_of(&self, activity: &str) {
        if let Some(reminders) = &self.reminders {
            reminders.set_activity(activity);
        }
    }

    /// The status line, as a count of the bytes that were sent.
    pub fn upload(&mut self) -> ProgressBar {
        self.remind_of("sending the context");
        self.spinner("{spinner} sending the context: {bytes}").clone()
    }

    fn spinner(&mut self, template: &'static str) -> &ProgressBar {
        self.status.get_or_insert_with(|| {
            let status = self.bars.insert(0, bar(template));
            status.enable_steady_tick(Duration::from_millis(100));
            status
        })
    }

    pub fn step(&mut self, number: u32, of: u32, text: &str, cached: bool) {
        self.end_line();
        self.status("");
        self.remind_of(&format!("step {number} of {of}"));
        self.print(&line(&format!("[{number}/{of}] {text}{}", if cached { " (cached)" } else { "" })));
    }

    /// On a terminal a line that has no end yet is shown beside the spinner, which would otherwise erase it.
    pub fn log(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        self.mid_line = !text.ends_with('\n');
        let Some(log) = &mut self.log else { return self.print(text) };
        let lines = log.add(text);
        let unfinished = log.unfinished();
        self.status(&unfinished);
        self.print(&lines);
    }

    fn end_line(&mut self) {
        if self.mid_line {
            self.log("\n");
        }
    }

    /// A build goes on though nobody reads this.
    fn print(&self, text: &str) {
        if text.is_empty() {
            return;
        }
        if let Some(reminders) = &self.reminders {
            reminders.note_output(text);
        }
        let _ = self.bars.suspend(|| pass_on(io::stderr(), text.as_bytes()));
    }

    /// Only layers that are on their way have a bar, since an image can have more than a screen has lines.
    pub fn layer(&mut self, digest: String, bytes: u64, size: u64) {
        let amount = format!("{} of {}", HumanBytes(bytes), HumanBytes(size));
        self.remind_of(&format!("pulling the layer {}: {amount}", short(&digest)));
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
        self.end_line();
        self.status.iter().chain(self.layers.values()).for_each(ProgressBar::finish_and_clear);
        let _ = self.bars.clear();
    }
}

fn bar(template: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are constants");
    ProgressBar::hidden().with_style(style).with_finish(ProgressFinish::AndClear)
}
