//! The keys that detach from a command's terminal.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};

const CTRL_P: u8 = 0x10;
const CTRL_Q: u8 = 0x11;

/// Ends at Ctrl-P Ctrl-Q. As in Docker, a Ctrl-P waits for the key after it.
pub struct UntilDetach<R> {
    keys: R,
    ready: VecDeque<u8>,
    held: bool,
    ended: bool,
}

impl<R> UntilDetach<R> {
    pub fn new(keys: R) -> Self {
        Self { keys, ready: VecDeque::new(), held: false, ended: false }
    }
}

impl<R: Read> Read for UntilDetach<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.ready.is_empty() && !self.ended && !buffer.is_empty() {
            let length = match self.keys.read(buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                length => length?,
            };
            self.ended = length == 0;
            for &key in &buffer[..length] {
                if self.held && key == CTRL_Q {
                    self.ended = true;
                    break;
                }
                self.ready.extend(self.held.then_some(CTRL_P));
                self.held = key == CTRL_P;
                self.ready.extend((!self.held).then_some(key));
            }
        }
        self.ready.read(buffer)
    }
}

#[test]
fn only_the_whole_sequence_detaches_however_it_is_split() {
    let typed = b"a\x11\x10b\x10\x10\x11never";
    for split in 0..typed.len() {
        let mut passed = Vec::new();
        UntilDetach::new(typed[..split].chain(&typed[split..])).read_to_end(&mut passed).unwrap();
        assert_eq!(passed, b"a\x11\x10b\x10", "split at {split}");
    }
}
