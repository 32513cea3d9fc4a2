//! `brood compose`. A service is a sandbox with a background command, which its metadata marks.

mod down;
mod health;
mod instance;
mod logs;
mod plan;
mod project;
mod ps;
mod rescue;
mod start;
mod unnamed;
mod up;

use crate::arguments::CommandOptions;
use crate::arguments::compose::{Action, Exec, Options};
use crate::client::Client;
use crate::{command, show};
use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use instance::{Instance, State};
use std::io::{self, IsTerminal};

pub async fn act(client: impl Fn() -> Result<Client>, Options { project, action }: Options) -> Result<u8> {
    let options = project.resolve()?;
    match action {
        Action::Config { services } => {
            show::either(true, &project::load(options, &services)?, |_| String::new())?
        }
        Action::Up(up) => {
            let project = project::load(options, &up.services)?;
            return up::up(&client()?, &project, &up).await;
        }
        Action::Ps { json, services, .. } => {
            let client = client()?;
            ps::print(&client, &instance::named(&client, &project::name(&options)?, &services).await?, json)
                .await?
        }
        Action::Logs { follow, tail, no_log_prefix, services } => {
            let client = client()?;
            let instances = instance::named(&client, &project::name(&options)?, &services).await?;
            let print = async |instance: &Instance| {
                let prefix = logs::prefix(&instance.service, instances.iter().map(|it| &it.service));
                logs::print(&client, instance, if no_log_prefix { "" } else { &prefix }, follow, tail).await
            };
            if follow {
                try_join_all(instances.iter().map(print)).await?;
            } else {
                for instance in &instances {
                    print(instance).await?;
                }
            }
        }
        Action::Exec(exec) => return run_in_service(&client()?, &project::name(&options)?, exec).await,
        Action::Down { volumes, .. } => return down::down(&client()?, &options, volumes).await,
    }
    Ok(0)
}

async fn run_in_service(client: &Client, project: &str, exec: Exec) -> Result<u8> {
    let Exec { no_tty, detach, env, workdir, user, service, argv, .. } = exec;
    let instance = instance::named(client, project, &[service]).await?.swap_remove(0);
    match instance.state(client).await? {
        State::Running(_) => {}
        state => bail!("the service {} {state}", instance.service),
    }
    let options = CommandOptions {
        interactive: !detach,
        // A terminal would garble output that goes to a file.
        tty: !no_tty && !detach && io::stdin().is_terminal() && io::stdout().is_terminal(),
        detach,
        env,
        workdir: workdir.or(instance.settings.workdir),
        user: user.or(instance.settings.user),
        timeout: None,
    };
    command::exec(client, &instance.sandbox.id, options, argv).await
}
