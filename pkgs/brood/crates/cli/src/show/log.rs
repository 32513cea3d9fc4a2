//! A guest's output, as lines that cannot steer a terminal.

use super::text::inert;

/// A longer line is broken, so that one with no end takes no more memory than this.
const MAX_LINE: usize = 16 << 10;

#[derive(Default)]
pub struct Log {
    unfinished: String,
}

impl Log {
    /// Returns the lines that `text` completes.
    pub fn add(&mut self, text: &str) -> String {
        let mut lines = String::new();
        for piece in text.split_inclusive('\n') {
            self.unfinished += piece;
            // A program that draws a bar returns to the start of the line, and writes over it.
            if let Some(end) = self.unfinished.trim_end_matches(['\r', '\n']).rfind('\r') {
                self.unfinished.drain(..=end);
            }
            if piece.ends_with('\n') || self.unfinished.len() > MAX_LINE {
                lines += &(self.unfinished() + "\n");
                self.unfinished.clear();
            }
        }
        lines
    }

    pub fn unfinished(&self) -> String {
        let plain = anstream::adapter::strip_str(self.unfinished.trim_end_matches(['\r', '\n'])).to_string();
        Vec::from_iter(plain.split('\t').map(inert)).join("\t")
    }
}

#[test]
fn only_text_is_left_wherever_the_output_is_cut() {
    let output = "\x1b[1;31mred\x1b[0m\tü\r\n\x1b]0;title\x07\n1%\r2%\r\n\x1b]never ends\na\u{202e}b\nrest\r";
    for (cut, _) in output.char_indices() {
        let mut log = Log::default();
        assert_eq!(log.add(&output[..cut]) + &log.add(&output[cut..]), "red\tü\n\n2%\n\na b\n", "{cut}");
        assert_eq!(log.unfinished(), "rest");
    }
    assert_eq!(Log::default().add(&"x".repeat(MAX_LINE + 1)).len(), MAX_LINE + 2);
}
