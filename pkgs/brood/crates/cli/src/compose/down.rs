//! Stopping services, and deleting what they leave.

use super::instance::{self, Instance, State};
use super::{rescue, unnamed};
use crate::client::{Client, sandbox_route};
use crate::{command, resources, show};
use anyhow::{Context, Result};
use brood_compose::Project;
use futures_util::future::join_all;
use rustix::process::Signal;
use std::collections::BTreeSet;
use std::time::Duration;

pub async fn down(client: &Client, options: &brood_compose::Options, with_volumes: bool) -> Result<u8> {
    let project = super::project::name(options)?;
    let instances = instance::all(client, &project).await?;
    // A file that merely lies nearby may be another project's, and must not decide what is deleted.
    let is_named = options.name.is_none() || !options.files.is_empty();
    let mut volumes = BTreeSet::new();
    if with_volumes {
        volumes.extend(instances.iter().flat_map(|it| it.settings.volumes.clone()));
        volumes.extend(unnamed::of_project(client, &project).await?);
        let declared = match brood_compose::declared_volumes(options, &project) {
            Err(_) if !is_named => Vec::new(),
            declared => declared.map_err(super::project::list_problems)?,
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
    // A project can be taken down whatever has become of its file.
    let every_profile = brood_compose::Options { profiles: vec!["*".into()], ..options.clone() };
    let file = brood_compose::load(&every_profile).ok().filter(|_| is_named);
    Stop { client, project: file.as_ref(), gently: true, keeps_files: !with_volumes }.all(instances).await?;
    resources::remove(client, "volumes", &Vec::from_iter(volumes), true).await
}

/// How services are stopped and their sandboxes removed.
pub struct Stop<'a> {
    pub client: &'a Client,
    pub project: Option<&'a Project>,
    /// Whether each gets its stop signal and its grace period.
    pub gently: bool,
    /// Whether the files of unnamed volumes are wanted afterwards.
    pub keeps_files: bool,
}

impl Stop<'_> {
    /// Each goes before those that it depends on. A failure spares none of the others.
    pub async fn all(&self, mut left: Vec<Instance>) -> Result<()> {
        let mut outcome = Ok(());
        while !left.is_empty() {
            let needed: BTreeSet<_> = left.iter().flat_map(|it| it.settings.depends_on.clone()).collect();
            let mut now: Vec<_> = left.extract_if(.., |it| !needed.contains(&it.service)).collect();
            // Sandboxes from different versions of the file can form a cycle.
            if now.is_empty() {
                now.append(&mut left);
            }
            let outcomes = join_all(now.iter().map(|instance| self.one(instance))).await;
            outcome = outcomes.into_iter().fold(outcome, Result::and);
        }
        outcome
    }

    async fn one(&self, instance: &Instance) -> Result<()> {
        let Instance { service, sandbox, .. } = instance;
        let in_file = self.project.and_then(|project| project.services.get(service));
        let stays =
            || format!("{service} stays in the sandbox {}, since its files cannot be moved", sandbox.id);
        let stranded = match self.keeps_files {
            true => rescue::stranded(self.client, instance, in_file).await.with_context(stays)?,
            false => Vec::new(),
        };
        if self.gently {
            self.ask(instance).await;
        }
        if !stranded.is_empty() {
            self.end_command(instance, Signal::KILL.as_raw()).await.with_context(stays)?;
            rescue::rescue(self.client, instance, stranded).await.with_context(stays)?;
        }
        let removed = self.client.delete(&sandbox_route(&sandbox.id), true).await;
        removed.with_context(|| format!("cannot remove {service}"))?;
        show::notice(&format!("{service} is removed"));
        Ok(())
    }

    async fn ask(&self, instance: &Instance) {
        let Instance { service, settings, .. } = instance;
        if settings.grace_ms == 0 {
            return;
        }
        let grace = Duration::from_millis(settings.grace_ms);
        match tokio::time::timeout(grace, self.end_command(instance, settings.stop_signal)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => {
                show::notice(&format!("{service} cannot be asked to stop, and is killed: {error:#}"))
            }
            Err(_) => show::notice(&format!("{service} did not stop within {grace:?}, and is killed")),
        }
    }

    async fn end_command(&self, instance: &Instance, signal: i32) -> Result<()> {
        if let State::Running(it) = instance.state(self.client).await? {
            let sent = command::kill(self.client, &instance.sandbox.id, it.command, signal).await;
            // It may have ended meanwhile.
            if matches!(instance.state(self.client).await?, State::Running(_)) {
                sent?;
                instance.end(self.client).await?;
            }
        }
        Ok(())
    }
}
