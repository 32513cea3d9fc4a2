//! Making a preview's URL. Each port of each sandbox has a host name of its own, `PORT-ID.` before that of
//! `preview_url`, so that a browser keeps their pages apart.

use super::handle::Handle;
use crate::clock::{epoch_ms, timestamp};
use crate::error::Result;
use crate::host::Host;
use crate::refuse;
use brood_api::{CreatePreview, INTERPRETER_PORT, Preview};
use std::time::Duration;

/// The name of the query parameter, and of the cookie, that holds the token.
pub const TOKEN_NAME: &str = "brood_token";
const DEFAULT_TTL_MS: u64 = 60 * 60 * 1000;
const MAX_TTL_MS: u64 = 30 * 24 * DEFAULT_TTL_MS;

pub async fn create(
    host: &Host,
    sandbox: &Handle,
    CreatePreview { port, ttl_ms }: CreatePreview,
) -> Result<Preview> {
    let ttl_ms = ttl_ms.unwrap_or(DEFAULT_TTL_MS);
    if port == 0 || !(1..=MAX_TTL_MS).contains(&ttl_ms) {
        refuse!(BadRequest, "a preview is for a port from 1 to 65535, and lasts 1 ms to 30 days");
    }
    if port == INTERPRETER_PORT {
        refuse!(BadRequest, "port {port} is the code interpreter's, and has no previews");
    }
    sandbox.look(|sandbox| sandbox.check_alive())?;
    let id = sandbox.id();
    let signer = host.tokens.signer(sandbox.owner_key().as_deref()).await?;
    let token = signer.preview_token(id, port, epoch_ms() + ttl_ms);
    let origin = host.settings.now().config.preview_url.replacen("://", &format!("://{port}-{id}."), 1);
    Ok(Preview {
        url: format!("{origin}/?{TOKEN_NAME}={token}"),
        token,
        expires_at: timestamp(Duration::from_millis(ttl_ms)),
    })
}
