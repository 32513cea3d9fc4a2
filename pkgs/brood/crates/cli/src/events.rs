//! `brood events`.

use crate::client::{Body, Client, Lines, MAX_HANG_UPS, hung_up};
use crate::show;
use anyhow::{Result, bail};
use hyper::Method;

/// Goes on with the next daemon when one stops. What happens in between is missed.
pub async fn follow(client: &Client, json: bool) -> Result<u8> {
    let mut hang_ups = 0;
    while hang_ups <= MAX_HANG_UPS {
        let body = match client.send(Method::GET, "/v1/events", "*/*", Body::empty()).await {
            Err(error) if hung_up(&error) => {
                hang_ups += 1;
                continue;
            }
            body => body?,
        };
        hang_ups = 0;
        let mut lines = Lines::new(body);
        while let Ok(Some(line)) = lines.next().await {
            match json {
                true => show::print_json(&line)?,
                false => {
                    show::pass_on(std::io::stdout(), show::event(&serde_json::from_slice(&line)?).as_bytes())?
                }
            }
        }
    }
    bail!("the daemon keeps hanging up; see `journalctl -u brood`")
}
