//! `up`: all that can be refused first, then what is outdated goes, then `start` brings the rest.

use super::down::Stop;
use super::instance::{self, Instance, State};
use super::plan::Plan;
use super::start::{Goal, Starter};
use super::{logs, unnamed};
use crate::arguments::compose::Up;
use crate::client::{Client, segment};
use crate::signals::{INTERRUPT, Signals, TERMINATE};
use crate::{resources, sandboxes, show};
use anyhow::{Context, Result, ensure};
use brood_api::{ResumeSandbox, Volume};
use brood_compose::{Condition, Project};
use futures_util::future::try_join_all;
use std::collections::BTreeMap;

pub async fn up(client: &Client, project: &Project, options: &Up) -> Result<u8> {
    let plans = plan(client, project).await?;
    provide_volumes(client, project).await?;
    let kept = clear(client, project, &plans, options).await?;
    provide_unnamed_volumes(client, project, &plans, &kept, options).await?;
    let starter = Starter::new(client, project, &plans, kept);
    if options.detach || options.wait {
        let goal = if options.wait { Goal::Ready } else { Goal::Started };
        try_join_all(project.order.iter().map(|name| starter.reach(name, goal))).await?;
        return Ok(0);
    }

    let mut signals = Signals::catch(&[INTERRUPT, TERMINATE])?;
    let follow = async |name: &String| {
        let instance = starter.reach(name, Goal::Started).await?;
        logs::print(client, &instance, &logs::prefix(name, project.order.iter()), true, None).await
    };
    let signal = tokio::select! {
        outcome = try_join_all(project.order.iter().map(follow)) => return outcome.map(|_| 0),
        signal = signals.next() => signal,
    };
    show::notice("stopping; Ctrl-C again kills");
    starter.settle().await;
    let stop = async |gently| {
        let mut instances = instance::all(client, &project.name).await?;
        instances.retain(|it| plans.contains_key(&*it.service));
        Stop { client, project: Some(project), gently, keeps_files: true }.all(instances).await
    };
    tokio::select! {
        outcome = stop(true) => return outcome.map(|()| 128 + signal),
        _ = signals.next() => {}
    }
    // No signal kills us any more, so a third has to.
    tokio::select! {
        outcome = stop(false) => outcome?,
        _ = signals.next() => {}
    }
    Ok(128 + signal)
}

/// One after another, so that the builds' logs do not mix.
async fn plan<'a>(client: &Client, project: &'a Project) -> Result<BTreeMap<&'a str, Plan>> {
    let mut plans = BTreeMap::<&str, Plan>::new();
    for name in &project.order {
        let service = &project.services[name];
        for (other, dependency) in &service.depends_on {
            ensure!(
                dependency.condition != Condition::ServiceHealthy
                    || plans[&**other].settings.healthcheck.is_some(),
                "{name} waits for {other} to be healthy, but neither that service nor its image has a healthcheck"
            );
        }
        if service.build.is_some() {
            show::notice(&format!("building {name}"));
        }
        let plan =
            Plan::new(client, project, name).await.with_context(|| format!("cannot prepare {name}"))?;
        plans.insert(name, plan);
    }
    Ok(plans)
}

async fn provide_volumes(client: &Client, project: &Project) -> Result<()> {
    let mounts = || project.services.values().flat_map(|service| &service.volumes);
    for volume in project.volumes.values().filter(|it| mounts().any(|mount| mount.volume == it.name)) {
        if volume.external {
            let found = client.get::<Volume>(&format!("/v1/volumes/{}", segment(&volume.name))).await;
            found.with_context(|| format!("the volume {} is external, so it has to exist", volume.name))?;
        } else {
            resources::provide_volume(client, &volume.name).await?;
        }
    }
    Ok(())
}

/// It comes after [`clear`], which may have files for them.
async fn provide_unnamed_volumes(
    client: &Client,
    project: &Project,
    plans: &BTreeMap<&str, Plan>,
    kept: &BTreeMap<String, Instance>,
    options: &Up,
) -> Result<()> {
    for (name, plan) in plans.iter().filter(|(name, _)| !kept.contains_key(**name)) {
        for mount in &plan.unnamed {
            if options.renew_anon_volumes {
                unnamed::remove(client, mount).await?;
            }
            if !unnamed::exists(client, mount).await? {
                unnamed::create(client, mount, project.services[*name].disk_mib).await?;
            }
        }
    }
    Ok(())
}

/// Returns those that stay. The others all go before anything starts, since a port or a volume may change hands.
async fn clear(
    client: &Client,
    project: &Project,
    plans: &BTreeMap<&str, Plan>,
    options: &Up,
) -> Result<BTreeMap<String, Instance>> {
    let mut kept = BTreeMap::new();
    let mut outdated = Vec::new();
    let mut orphans = Vec::new();
    for instance in instance::all(client, &project.name).await? {
        let name = instance.service.clone();
        let Some(plan) = plans.get(&*name) else {
            match (project.defined.contains(&name), options.remove_orphans) {
                (true, _) => {}
                (false, true) => orphans.push(instance),
                (false, false) => {
                    show::notice(&format!("{name} is not in the file; --remove-orphans takes it down"))
                }
            }
            continue;
        };
        let is_forced = options.force_recreate || (options.renew_anon_volumes && !plan.unnamed.is_empty());
        // A service that has crashed starts afresh, and does not go back to a pause that may be months old.
        let is_current = plan.describes(&instance) && !instance.sandbox.interrupted;
        let may_stay = is_current && !is_forced && !kept.contains_key(&name);
        if may_stay && instance.is_paused() {
            sandboxes::resume(client, &instance.sandbox.id, &ResumeSandbox::default()).await?;
        }
        if may_stay && matches!(instance.state(client).await?, State::Running(_)) {
            kept.insert(name, instance);
        } else {
            outdated.push(instance);
        }
    }
    let stop = Stop { client, project: Some(project), gently: true, keeps_files: true };
    // An orphan does not start again, so it has no volumes to renew.
    stop.all(orphans).await?;
    Stop { keeps_files: !options.renew_anon_volumes, ..stop }.all(outdated).await?;
    Ok(kept)
}
