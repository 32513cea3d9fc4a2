//! The `brood` command. It uses nothing but `/v1`.

mod arguments;
mod client;
mod command;
mod doctor;
mod events;
mod image;
mod show;
mod stdin;

use anyhow::Result;
use arguments::{Action, Arguments, ConfigAction, PoolAction, TemplateAction};
use brood_proto::api::{
    BuildTemplate, CheckStatus, CreateSandbox, ErrorCode, Pool, Run, Sandbox, SetPool, SetTimeout, Template,
};
use clap::Parser;
use client::{Body, Client, MAX_HANG_UPS, code_of, hung_up, idempotency_key, segment};
use hyper::Method;
use std::process::ExitCode;

/// brood's own failure, as opposed to the command's.
const FAILURE: u8 = 125;

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { FAILURE.into() } else { ExitCode::SUCCESS };
        }
    };

    let client = Client::new(arguments.socket);
    let outcome = runtime().and_then(|runtime| runtime.block_on(act(&client, arguments.action)));
    outcome.unwrap_or_else(|error| complain(&error)).into()
}

fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_io().build()?)
}

fn complain(error: &anyhow::Error) -> u8 {
    // Whoever read our output has left. Exit as a program killed by SIGPIPE does.
    if error.is::<show::ReaderLeft>() {
        return 141;
    }
    show::notice(&format!("{error:#}"));
    FAILURE
}

async fn act(client: &Client, action: Action) -> Result<u8> {
    match action {
        Action::Run { creation, options, entrypoint, keep, sandbox_timeout, rm: _, argv } => {
            let (mut command, key) =
                (options.command(argv)?, idempotency_key(creation.idempotency_key.clone())?);
            let sandbox =
                with_template(client, creation.request(std::mem::take(&mut command.env), sandbox_timeout))
                    .await?;
            let entrypoint = entrypoint.map(|program| vec![program]);
            let run = Run { sandbox, command, entrypoint, keep };
            return command::attach(client, "/v1/run", &run, Some(key), options.interactive, keep).await;
        }
        Action::Exec { options, id, argv } => {
            let path = format!("/v1/sandboxes/{}/exec", segment(&id));
            return command::attach(client, &path, &options.command(argv)?, None, options.interactive, false)
                .await;
        }
        Action::Create { creation, env, timeout, json } => {
            let key = idempotency_key(creation.idempotency_key.clone())?;
            let request = with_template(client, creation.request(env.resolve()?, timeout)).await?;
            let body = || Ok(Body::json(&request)?.with_key(Some(key.clone())));
            let sandbox: Sandbox = client.insist(Method::POST, "/v1/sandboxes", body).await?;
            show::warning(&sandbox);
            show::either(json, &sandbox, |sandbox| format!("{}\n", sandbox.id))?;
        }
        Action::Extend { id, time, json } => {
            let path = format!("/v1/sandboxes/{}/timeout", segment(&id));
            let sandbox: Sandbox =
                client.insist(Method::PUT, &path, || Body::json(&SetTimeout { timeout_ms: time })).await?;
            show::either(json, &sandbox, |it| format!("{}\n", it.expires_at.as_deref().unwrap_or_default()))?;
        }
        Action::Stats { id, json } => {
            show::either(
                json,
                &client.get(&format!("/v1/sandboxes/{}/usage", segment(&id))).await?,
                show::usage,
            )?;
        }
        Action::Events { json } => return events::follow(client, json).await,
        Action::Ls { all, metadata, json, quiet } => {
            let filter = metadata.map(|entry| format!("&metadata={}", segment(&entry))).unwrap_or_default();
            let sandboxes: Vec<Sandbox> = client.get(&format!("/v1/sandboxes?all={all}{filter}")).await?;
            show::either(json, &sandboxes, |all| if quiet { show::ids(all) } else { show::sandboxes(all) })?;
        }
        Action::Inspect { id, json } => {
            show::either(
                json,
                &client.get(&format!("/v1/sandboxes/{}", segment(&id))).await?,
                show::sandbox,
            )?;
        }
        Action::Logs { id } => {
            let console = client.bytes(Method::GET, &format!("/v1/sandboxes/{}/logs", segment(&id))).await?;
            show::pass_on(std::io::stdout(), &console)?;
        }
        Action::Rm { ids, force } => return Ok(remove_each(client, "sandboxes", ids, force).await),
        Action::Template(TemplateAction::Build { name, image, vcpus, memory, disk, env, json }) => {
            let request = BuildTemplate {
                name: Some(name),
                image,
                vcpus,
                memory_mib: memory,
                disk_mib: disk,
                env: env.resolve()?,
            };
            show::either(json, &image::build(client, request).await?, show::built)?;
        }
        Action::Template(TemplateAction::Ls { json }) => {
            show::either(json, &client.get::<Vec<Template>>("/v1/templates").await?, |all| {
                show::templates(all)
            })?;
        }
        Action::Template(TemplateAction::Rm { names }) => {
            return Ok(remove_each(client, "templates", names, false).await);
        }
        Action::Pool(PoolAction::Set { name, sizes, json }) => {
            let pool: Pool = client
                .call(Method::PUT, &format!("/v1/pools/{}", segment(&name)), &SetPool::from(sizes))
                .await?;
            show::either(json, &pool, |pool| show::pools(std::slice::from_ref(pool)))?;
        }
        Action::Pool(PoolAction::Ls { json }) => {
            show::either(json, &client.get::<Vec<Pool>>("/v1/pools").await?, |all| show::pools(all))?;
        }
        Action::Doctor { json } => {
            let checks = doctor::examine(client).await;
            show::either(json, &checks, |all| show::checks(all))?;
            return Ok(checks.iter().any(|check| check.status == CheckStatus::Failed).into());
        }
        Action::Config(ConfigAction::Check { file }) => {
            brood_config::Config::load(&file)?;
            show::pass_on(std::io::stdout(), format!("{} is valid\n", file.display()).as_bytes())?;
        }
    }
    Ok(0)
}

/// An image becomes a template first, under a name that follows from its content.
async fn with_template(client: &Client, mut request: CreateSandbox) -> Result<CreateSandbox> {
    if request.template.contains([':', '/']) {
        let build = BuildTemplate { image: request.template, ..Default::default() };
        request.template = image::build(client, build).await?.template.name;
    }
    Ok(request)
}

/// Goes on past a failure, as `rm` does.
async fn remove_each(client: &Client, collection: &str, names: Vec<String>, force: bool) -> u8 {
    let mut status = 0;
    for name in names {
        let path = format!("/v1/{collection}/{}", segment(&name));
        let (mut outcome, mut tries) = (client.bytes(Method::DELETE, &path).await, 0);
        while tries < MAX_HANG_UPS && outcome.as_ref().is_err_and(hung_up) {
            (outcome, tries) = (client.bytes(Method::DELETE, &path).await, tries + 1);
        }
        // A daemon that hung up may have done it first.
        if let Err(error) = outcome
            && !((force || tries > 0) && code_of(&error) == Some(ErrorCode::NotFound))
        {
            status = complain(&error);
        }
    }
    status
}
