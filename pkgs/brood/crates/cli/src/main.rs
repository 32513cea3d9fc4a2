//! The `brood` command. It uses nothing but `/v1`.

mod arguments;
mod backups;
mod checkpoints;
mod client;
mod code;
mod command;
mod compose;
mod copy;
mod doctor;
mod events;
mod files;
mod fleet;
mod image;
mod launch;
mod manual;
mod mcp;
mod ports;
mod process;
mod resources;
mod sandboxes;
mod show;
mod signals;
mod streams;
mod terminal;

use anyhow::Result;
use arguments::{Action, Arguments, ConfigAction};
use brood_api::{CheckStatus, Collect, CreatePreview, DiskItem, ForkSandbox, ResumeSandbox};
use client::{Client, sandbox_route};
use hyper::Method;
use process::{FAILURE, act_on_each, exit, runtime};

fn main() {
    let arguments = Arguments::read(std::env::args_os()).unwrap_or_else(|error| {
        let _ = error.print();
        exit(Ok(if error.use_stderr() { FAILURE } else { 0 }))
    });
    // The runtime is never dropped, which would wait for a name lookup that has timed out.
    match runtime() {
        Ok(runtime) => exit(runtime.block_on(act(arguments))),
        Err(error) => exit(Err(error)),
    }
}

async fn act(Arguments { connection, action }: Arguments) -> Result<u8> {
    // What needs no daemon must not fail over a remote one's settings.
    let client = || Client::new(&connection);
    match action {
        Action::Run(options) => return command::run(&client()?, options).await,
        Action::Exec { options, id, argv } => return command::exec(&client()?, &id, options, argv).await,
        Action::Code(options) => return code::run(&client()?, options).await,
        Action::Ps { id, json } => {
            show::either(json, &command::list(&client()?, &id).await?, |all| show::commands(all))?
        }
        Action::Attach { interactive, id, command } => {
            return command::attach(&client()?, &id, command, interactive).await;
        }
        Action::Kill { signal, id, command } => command::kill(&client()?, &id, command, signal).await?,
        Action::Logs { id, command: Some(command) } => command::print_log(&client()?, &id, command).await?,
        Action::Logs { id, command: None } => sandboxes::print_console(&client()?, &id).await?,

        Action::Cp(options) => copy::copy(&client()?, options).await?,
        Action::File(options) => return files::act(&client()?, options).await,
        Action::PortForward { id, ports } => ports::forward(&client()?, &id, &ports).await?,
        Action::Preview { id, port, ttl, json } => {
            ports::preview(&client()?, &id, CreatePreview { port, ttl_ms: ttl }, json).await?
        }

        Action::Create { creation, env, timeout, json } => {
            sandboxes::create(&client()?, creation, env.resolve()?, timeout, json).await?
        }
        Action::Extend { id, time, json } => sandboxes::extend(&client()?, &id, time, json).await?,
        Action::Network { id, options, reset, json } => {
            let policy = options.policy().or(reset.then(Default::default));
            sandboxes::network(&client()?, &id, policy, json).await?
        }
        Action::Pause { ids, disk_only } => {
            let client = client()?;
            return act_on_each(&ids, async |id| sandboxes::pause(&client, id, disk_only).await).await;
        }
        Action::Resume { ids, boot, timeout } => {
            let client = client()?;
            let request = ResumeSandbox { timeout_ms: timeout, boot };
            return act_on_each(&ids, async |id| sandboxes::resume(&client, id, &request).await).await;
        }
        Action::Fork { id, count, timeout, metadata, json } => {
            let request =
                ForkSandbox { count, timeout_ms: timeout, metadata: metadata.into_iter().collect() };
            sandboxes::fork(&client()?, &id, request, json).await?
        }
        Action::Save { id, name, disk_only, json } => {
            sandboxes::save(&client()?, &id, name, disk_only, json).await?
        }
        Action::Checkpoint { id, name, json } => checkpoints::take(&client()?, &id, name, json).await?,
        Action::Checkpoints(action) => return checkpoints::act(&client()?, action).await,
        Action::Rollback { id, checkpoint, json } => {
            checkpoints::roll_back(&client()?, &id, checkpoint, json).await?
        }
        Action::Undo { id, json } => checkpoints::undo(&client()?, &id, json).await?,
        Action::Export { id, file } => return fleet::export(&client()?, &id, &file).await,
        Action::Import { file, json } => fleet::import(&client()?, &file, json).await?,
        Action::Ls { all, metadata, json, quiet } => {
            sandboxes::list(&client()?, all, metadata, json, quiet).await?
        }
        Action::Inspect { id, json } => {
            show::either(json, &client()?.get(&sandbox_route(&id)).await?, show::sandbox)?
        }
        Action::Stats { id, json } => {
            show::either(json, &client()?.get(&(sandbox_route(&id) + "/usage")).await?, show::usage)?
        }
        Action::Rm { ids, force } => return resources::remove(&client()?, "sandboxes", &ids, force).await,

        Action::Compose(options) => return compose::act(client, options).await,
        Action::Mcp(options) => mcp::serve(client()?, options).await?,
        Action::Template(action) => return resources::template(&client()?, action).await,
        Action::Pool(action) => resources::pool(&client()?, action).await?,
        Action::Volume(action) => return resources::volume(&client()?, action).await,
        Action::Key(action) => return resources::key(client, action).await,
        Action::Backup { file } => return backups::back_up(&client()?, &file).await,
        Action::Restore { file, json } => backups::restore(&client()?, &file, json).await?,
        Action::Unclaimed(action) => return backups::unclaimed(&client()?, action).await,
        Action::Df { json } => {
            show::either(json, &client()?.get::<Vec<DiskItem>>("/v1/disk").await?, |all| show::disk(all))?
        }
        Action::Gc { unnamed, json } => show::either(
            json,
            &client()?.call(Method::POST, "/v1/gc", &Collect { unnamed }).await?,
            show::collected,
        )?,

        Action::Events { json } => return events::follow(&client()?, json).await,
        Action::Host { json } => show::either(json, &client()?.get("/v1/host").await?, show::host)?,
        Action::Drain { cancel: true, json, .. } => return fleet::end_drain(&client()?, json).await,
        Action::Drain { timeout, json, .. } => return fleet::drain(&client()?, timeout, json).await,
        Action::Doctor { json } => {
            let checks = doctor::examine(&client()?).await;
            show::either(json, &checks, |all| show::checks(all))?;
            return Ok(checks.iter().any(|check| check.status == CheckStatus::Failed).into());
        }
        Action::Config(ConfigAction::Check { file }) => {
            brood_config::Config::load(&file)?;
            show::print_line(&format!("{} is valid", file.display()))?
        }
        Action::Completions { shell } => manual::completions(shell)?,
        Action::Man { dir } => manual::pages(dir.as_deref())?,
    }
    Ok(0)
}
