//! Backing a host up, and bringing stored things back.

use crate::arguments::UnclaimedAction;
use crate::client::{Body, Client, segment};
use crate::{resources, show, streams};
use anyhow::Result;
use brood_api::{Restored, Sandbox, Unclaimed};
use hyper::Method;
use std::path::Path;

pub async fn back_up(client: &Client, path: &Path) -> Result<u8> {
    let sandboxes: Vec<Sandbox> = client.get("/v1/sandboxes").await?;
    if sandboxes.iter().any(|sandbox| sandbox.checkpoints > 0) {
        show::notice(
            "a backup has only the latest pause or checkpoint of each sandbox, and no older checkpoints",
        );
    }
    streams::download(client, "/v1/host/backup", path).await
}

pub async fn restore(client: &Client, path: &Path, json: bool) -> Result<()> {
    let restored: Restored =
        client.exchange(Method::POST, "/v1/host/restore", streams::upload(path)?).await?;
    show::either(json, &restored, show::restored)
}

pub async fn unclaimed(client: &Client, action: UnclaimedAction) -> Result<u8> {
    match action {
        UnclaimedAction::Ls { json, quiet } => {
            let unclaimed: Vec<Unclaimed> = client.get("/v1/unclaimed").await?;
            show::either(json, &unclaimed, |all| match quiet {
                true => all.iter().map(|it| show::line(&it.name)).collect(),
                false => show::unclaimed(all),
            })?;
            Ok(0)
        }
        UnclaimedAction::Recover { names } => {
            let recover = async |name: &str| {
                client
                    .tell(Method::POST, &format!("/v1/unclaimed/{}/recover", segment(name)), Body::empty())
                    .await
            };
            crate::process::act_on_each(&names, recover).await
        }
        UnclaimedAction::Rm { names } => resources::remove(client, "unclaimed", &names, false).await,
    }
}
