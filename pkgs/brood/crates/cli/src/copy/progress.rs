//! The progress bar of a copy. It shows only on a terminal.

use indicatif::{ProgressBar, ProgressStyle};
use std::io::{self, IsTerminal};

#[derive(Clone)]
pub struct Progress(ProgressBar);

impl Progress {
    pub fn new(quiet: bool) -> Self {
        let bar = if quiet || !io::stderr().is_terminal() {
            ProgressBar::hidden()
        } else {
            ProgressBar::no_length()
        };
        Self(bar.with_style(style("{bytes} {binary_bytes_per_sec}")))
    }

    pub fn expect(&self, bytes: u64) {
        self.0.set_style(style("{wide_bar} {bytes}/{total_bytes} {binary_bytes_per_sec} {eta}"));
        self.0.set_length(bytes);
    }

    pub fn advance(&self, bytes: usize) {
        self.0.inc(bytes as u64);
    }

    pub fn finish(&self) {
        self.0.finish_and_clear();
    }

    pub fn notice(&self, message: &str) {
        self.0.suspend(|| crate::show::notice(message));
    }
}

fn style(template: &'static str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are constants")
}
