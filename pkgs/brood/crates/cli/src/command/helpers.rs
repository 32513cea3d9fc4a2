//! What goes towards a command: input, signals and the terminal's size. They have a thread of their own,
//! because the main one blocks while our reader is slow.

use super::stdin::{self, Feeding};
use crate::client::{Body, Client};
use crate::signals::{HANG_UP, INTERRUPT, QUIT, Signals, TERMINATE, WINDOW_CHANGE};
use crate::{show, terminal};
use anyhow::Result;
use brood_api::{Signal, TerminalSize};
use hyper::Method;
use tokio::sync::watch;

#[derive(Clone, Copy)]
pub struct Controls {
    pub stdin: Option<Feeding>,
    pub raw: bool,
    /// Whether the command runs on without us.
    pub background: bool,
    /// Whether its terminal follows ours.
    pub resize: bool,
    /// The size of its terminal, if we know it.
    pub size: Option<TerminalSize>,
}

pub fn start(client: Client, route: String, controls: Controls, offsets: watch::Receiver<u64>) -> Result<()> {
    let runtime = crate::process::runtime()?;
    // They are caught before the terminal is raw, so that none can kill us and leave it so.
    let (signals, changes) = {
        let _context = runtime.enter();
        let fatal: &[u8] =
            if controls.raw { &[HANG_UP, INTERRUPT, QUIT, TERMINATE] } else { &[INTERRUPT, TERMINATE] };
        (Signals::catch(fatal)?, controls.resize.then(|| Signals::catch(&[WINDOW_CHANGE])).transpose()?)
    };
    if controls.raw {
        terminal::make_raw()?;
    }
    let helpers = async move {
        tokio::select! {
            status = heed(&client, &route, signals, !controls.raw && !controls.background) => status,
            Some(error) = async { follow_size(&client, &route, controls.size, changes?).await.err() } => Err(error),
            Some(outcome) = async { Some(stdin::send(&client, &route, controls.stdin?, offsets).await) } => {
                outcome.map(|()| {
                    terminal::restore();
                    show::notice("detached; the command runs on");
                    0
                })
            }
        }
    };
    std::thread::Builder::new().spawn(move || crate::process::exit(runtime.block_on(helpers)))?;
    Ok(())
}

/// With `forward`, the first signal goes to the command. At the next we leave, which kills a foreground command.
async fn heed(client: &Client, route: &str, mut signals: Signals, forward: bool) -> Result<u8> {
    if forward {
        let body = Body::json(&Signal { signal: signals.next().await.into() })?;
        let client = client.clone();
        let path = format!("{route}/signal");
        // The command may have ended meanwhile.
        tokio::spawn(async move { client.tell(Method::POST, &path, body).await });
    }
    Ok(128 + signals.next().await)
}

/// One request at a time, so that the last size is the one that stays.
async fn follow_size(
    client: &Client,
    route: &str,
    mut known: Option<TerminalSize>,
    mut changes: Signals,
) -> Result<()> {
    loop {
        if let Some(size) = terminal::size().filter(|size| Some(*size) != known) {
            // The command may have ended, and what else can go wrong shows on the output stream.
            let outcome = client.tell(Method::POST, &format!("{route}/resize"), Body::json(&size)?).await;
            known = outcome.is_ok().then_some(size);
        }
        changes.next().await;
    }
}
