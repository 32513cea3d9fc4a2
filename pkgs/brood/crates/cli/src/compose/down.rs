//! Stopping services, and deleting what they leave.

use super::instance::{self, Instance, State};
use crate::client::{Client, sandbox_route};
use crate::{command, resources, show};
use anyhow::{Context, Result};
use futures_util::future::join_all;
use std::collections::BTreeSet;
use std::time::Duration;

pub async fn down(client: &Client, options: &brood_compose::Options, with_volumes: bool) -> Result<u8> {
    let project = super::name(options)?;
    let instances = instance::all(client, &project).await?;
    let mut volumes = BTreeSet::new();
    if with_volumes {
        volumes.extend(instances.iter().flat_map(|it| it.settings.volumes.clone()));
        // A file that merely lies nearby may be another project's, whose volumes are not ours to delete.
        let is_named = options.name.is_none() || !options.files.is_empty();
        let declared = match brood_compose::volumes(options, &project) {
            Err(_) if !is_named => Vec::new(),
            declared => declared.map_err(super::list_problems)?,
        };
        for volume in declared {
            if volume.external {
                volumes.remove(&volume.name);
            } else if is_named || volume.name.starts_with(&format!("{project}_")) {
                volumes.insert(volume.name);
            }
        }
    }
    if instances.is_empty() && volumes.is_empty() {
        show::notice(&format!("nothing of the project {project} was found"));
    }
    stop(client, instances, true).await?;
    resources::remove(client, "volumes", &Vec::from_iter(volumes), true).await
}

/// Each goes before those that it depends on. A failure spares none of the others.
pub async fn stop(client: &Client, mut left: Vec<Instance>, gently: bool) -> Result<()> {
    let mut outcome = Ok(());
    while !left.is_empty() {
        let needed: BTreeSet<_> = left.iter().flat_map(|it| it.settings.depends_on.clone()).collect();
        let mut now: Vec<_> = left.extract_if(.., |it| !needed.contains(&it.service)).collect();
        // Sandboxes from different versions of the file can form a cycle.
        if now.is_empty() {
            now.append(&mut left);
        }
        let outcomes = join_all(now.iter().map(|instance| remove(client, instance, gently))).await;
        outcome = outcomes.into_iter().fold(outcome, Result::and);
    }
    outcome
}

async fn remove(client: &Client, instance: &Instance, gently: bool) -> Result<()> {
    let Instance { service, sandbox, settings } = instance;
    let ask = async {
        if let State::Running(it) = instance.state(client).await? {
            let sent = command::kill(client, &sandbox.id, it.command, settings.stop_signal).await;
            // It may have ended meanwhile.
            if matches!(instance.state(client).await?, State::Running(_)) {
                sent?;
                instance.end(client).await?;
            }
        }
        anyhow::Ok(())
    };
    if gently && settings.grace_ms > 0 {
        let grace = Duration::from_millis(settings.grace_ms);
        match tokio::time::timeout(grace, ask).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                show::notice(&format!("{service} cannot be asked to stop, and is killed: {error:#}"))
            }
            Err(_) => show::notice(&format!("{service} did not stop within {grace:?}, and is killed")),
        }
    }
    client
        .delete(&sandbox_route(&sandbox.id), true)
        .await
        .with_context(|| format!("cannot remove {service}"))?;
    show::notice(&format!("{service} is removed"));
    Ok(())
}
