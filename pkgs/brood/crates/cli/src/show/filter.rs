//! What a guest wrote, on its way to our output. A terminal gets only the text, and a pipe or a file every byte.

use super::log::Log;
use super::output::pass_on;
use super::text::steers;
use anyhow::Result;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;

pub struct Filter {
    /// Only for a terminal.
    log: Option<Log>,
    /// The start of a character that the next bytes may complete.
    undecoded: Vec<u8>,
}

impl Filter {
    pub fn new(out: &impl IsTerminal) -> Self {
        Self { log: out.is_terminal().then(Log::default), undecoded: Vec::new() }
    }

    /// Returns what can be written so far.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<u8> {
        let Some(log) = &mut self.log else { return bytes.into() };
        self.undecoded.extend(bytes);
        let last = self.undecoded.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
        let decodable = self.undecoded.drain(..self.undecoded.len() - last);
        log.add(&String::from_utf8_lossy(decodable.as_slice())).into()
    }

    /// As [`Self::push`], for the last bytes.
    pub fn finish(mut self, bytes: &[u8]) -> Vec<u8> {
        let mut shown = self.push(bytes);
        if let Some(mut log) = self.log {
            shown.extend(log.add(&String::from_utf8_lossy(&self.undecoded)).bytes());
            shown.extend(log.unfinished().bytes());
        }
        shown
    }
}

pub fn guest_text(out: impl AsFd + IsTerminal, bytes: &[u8]) -> Result<()> {
    pass_on(&out, &Filter::new(&out).finish(bytes))
}

/// JSON escapes only ASCII's control characters. A terminal gets the others escaped too, which means the same.
pub fn print_json(json: &[u8]) -> Result<()> {
    match io::stdout().is_terminal() {
        true => pass_on(io::stdout(), escaped(&String::from_utf8_lossy(json)).as_bytes()),
        false => pass_on(io::stdout(), json),
    }
}

fn escaped(json: &str) -> String {
    let escape = |c| if c > '~' && steers(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    json.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const OUTPUT: &[u8] =
        b"\x1b]0;title\x07\x1b[2Jcaf\xc3\xa9\r\n\xc2\x9b1m \x9b\x08\x1bP1\x1b\\\nend\xe2\x82";

    fn filtered(log: Option<Log>, cut: usize) -> Vec<u8> {
        let mut filter = Filter { log, undecoded: Vec::new() };
        let first = filter.push(&OUTPUT[..cut]);
        [first, filter.finish(&OUTPUT[cut..])].concat()
    }

    #[test]
    fn a_terminal_gets_the_text_and_a_pipe_the_bytes_wherever_they_are_cut() {
        for cut in 0..=OUTPUT.len() {
            let text = String::from_utf8(filtered(Some(Log::default()), cut)).unwrap();
            assert_eq!(text, "café\n 1m \u{fffd}\nend\u{fffd}", "{cut}");
            assert_eq!(filtered(None, cut), OUTPUT);
        }
    }

    #[test]
    fn json_for_a_terminal_has_the_same_value_and_no_control_characters() {
        let value = serde_json::json!({"name": "\x1b\x7f\u{9b}2J\u{202e}"});
        let shown = escaped(&serde_json::to_string_pretty(&value).unwrap());
        assert!(!shown.replace('\n', "").contains(steers), "{shown}");
        assert_eq!(serde_json::from_str::<serde_json::Value>(&shown).unwrap(), value);
    }
}
