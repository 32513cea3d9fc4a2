//! The serial console: output only, into a log that keeps its end.

use crate::snapshot::Section;
use anyhow::{Result, anyhow};
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};

const LOG_BYTES: usize = 64 << 10;

struct Log {
    bytes: VecDeque<u8>,
    limit: usize,
}

impl Default for Log {
    fn default() -> Self {
        Self { bytes: VecDeque::new(), limit: LOG_BYTES }
    }
}

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.bytes.extend(bytes);
        self.bytes.drain(..self.bytes.len().saturating_sub(self.limit));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone)]
struct Irq(Arc<dyn Fn() + Send + Sync>);

impl Trigger for Irq {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        (self.0)();
        Ok(())
    }
}

pub struct Console(Serial<Irq, NoEvents, Log>);

#[derive(Serialize, Deserialize)]
pub struct Saved(#[serde(with = "Registers")] SerialState);

impl Section for Saved {
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Registers {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Console {
    pub fn new(interrupt: impl Fn() + Send + Sync + 'static) -> Self {
        Self(Serial::new(Irq(Arc::new(interrupt)), Log::default()))
    }

    pub fn read(&mut self, register: u8) -> u8 {
        self.0.read(register)
    }

    pub fn write(&mut self, register: u8, value: u8) {
        // Only a full loopback FIFO fails, and hardware drops that byte too.
        let _ = self.0.write(register, value);
    }

    pub fn keep(&mut self, bytes: usize) {
        self.0.writer_mut().limit = bytes;
    }

    pub fn log(&self) -> [&[u8]; 2] {
        self.0.writer().bytes.as_slices().into()
    }

    pub fn save(&self) -> Saved {
        Saved(self.0.state())
    }

    pub fn restore(&mut self, saved: &Saved) -> Result<()> {
        let irq = self.0.interrupt_evt().clone();
        self.0 = Serial::from_state(&saved.0, irq, NoEvents, Log::default())
            .map_err(|error| anyhow!("serial port: {error}"))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_log_keeps_its_end() {
        let mut console = Console::new(|| {});
        for &byte in [&[b'x'; 2 * LOG_BYTES][..], b"end"].concat().iter() {
            console.write(0, byte);
        }
        assert_eq!(console.log().concat().len(), LOG_BYTES);
        assert!(console.log().concat().ends_with(b"xend"));
    }
}
