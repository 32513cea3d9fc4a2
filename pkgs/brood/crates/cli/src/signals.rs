//! Waiting for any of several signals.

use std::io;
use std::task::Poll;
use tokio::signal::unix::{Signal, SignalKind, signal};

pub const HANG_UP: u8 = 1;
pub const INTERRUPT: u8 = 2;
pub const QUIT: u8 = 3;
pub const TERMINATE: u8 = 15;
pub const WINDOW_CHANGE: u8 = 28;

pub struct Signals(Vec<(u8, Signal)>);

impl Signals {
    /// From here on they no longer have their default effect.
    pub fn catch(numbers: &[u8]) -> io::Result<Self> {
        let catch = |&number: &u8| Ok((number, signal(SignalKind::from_raw(number.into()))?));
        numbers.iter().map(catch).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> u8 {
        std::future::poll_fn(|context| {
            let mut all = self.0.iter_mut();
            let caught =
                all.find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
            caught.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
