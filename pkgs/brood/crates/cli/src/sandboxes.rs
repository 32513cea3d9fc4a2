//! Sandboxes, from their creation on.

use crate::arguments::Creation;
use crate::client::{Body, Client, code_of, idempotency_key, sandbox_route, segment};
use crate::{launch::launch, show};
use anyhow::{Result, bail};
use brood_api::{
    CreateSandbox, Env, ErrorCode, ForkSandbox, Network, ResumeSandbox, Sandbox, SaveSandbox, SetTimeout,
    Template,
};
use hyper::Method;

pub async fn create(
    client: &Client,
    creation: Creation,
    env: Env,
    timeout: Option<u64>,
    json: bool,
) -> Result<()> {
    let key = idempotency_key(creation.idempotency_key.clone())?;
    let send = async |request: CreateSandbox| {
        let body = || Body::keyed(&request, &key);
        client.insist(Method::POST, "/v1/sandboxes", body).await
    };
    let image = creation.image.clone();
    let sandbox: Sandbox = launch(client, creation.request(env, timeout), image, send).await?;
    show::warning(&sandbox);
    show::either(json, &sandbox, |it| show::line(&it.id))
}

pub async fn list(
    client: &Client,
    all: bool,
    metadata: Option<String>,
    json: bool,
    quiet: bool,
) -> Result<()> {
    let filter = metadata.map(|entry| format!("&metadata={}", segment(&entry))).unwrap_or_default();
    let sandboxes: Vec<Sandbox> = client.get(&format!("/v1/sandboxes?all={all}{filter}")).await?;
    show::either(json, &sandboxes, |all| if quiet { show::ids(all) } else { show::sandboxes(all) })
}

pub async fn print_console(client: &Client, id: &str) -> Result<()> {
    show::guest_text(std::io::stdout(), &client.bytes(Method::GET, &(sandbox_route(id) + "/logs")).await?)
}

pub async fn extend(client: &Client, id: &str, timeout_ms: u64, json: bool) -> Result<()> {
    let path = sandbox_route(id) + "/timeout";
    let sandbox: Sandbox =
        client.insist(Method::PUT, &path, || Body::json(&SetTimeout { timeout_ms })).await?;
    show::either(json, &sandbox, |it| show::line(it.expires_at.as_deref().unwrap_or_default()))
}

/// Shows the policy that is in force afterwards.
pub async fn network(client: &Client, id: &str, policy: Option<Network>, json: bool) -> Result<()> {
    let route = sandbox_route(id);
    let sandbox: Sandbox = match policy {
        Some(policy) => client.insist(Method::PUT, &(route + "/network"), || Body::json(&policy)).await?,
        None => client.get(&route).await?,
    };
    show::either(json, &sandbox.network, show::network)
}

pub async fn pause(client: &Client, id: &str, disk_only: bool) -> Result<()> {
    let action = if disk_only { "/pause-disk" } else { "/pause" };
    client
        .insist::<Sandbox>(Method::POST, &(sandbox_route(id) + action), || Ok(Body::empty()))
        .await
        .map(drop)
}

pub async fn resume(client: &Client, id: &str, request: &ResumeSandbox) -> Result<()> {
    match client
        .insist::<Sandbox>(Method::POST, &(sandbox_route(id) + "/resume"), || Body::json(request))
        .await
    {
        Err(error)
            if code_of(&error) == Some(ErrorCode::CannotRestore) && !error.to_string().contains("--boot") =>
        {
            bail!("{error}; `brood resume --boot {id}` keeps its files and loses its processes")
        }
        outcome => outcome.map(drop),
    }
}

pub async fn fork(client: &Client, id: &str, request: ForkSandbox, json: bool) -> Result<()> {
    let children: Vec<Sandbox> = client.call(Method::POST, &(sandbox_route(id) + "/fork"), &request).await?;
    show::either(json, &children, |all| show::ids(all))
}

pub async fn save(client: &Client, id: &str, name: String, disk_only: bool, json: bool) -> Result<()> {
    let template: Template =
        client.call(Method::POST, &(sandbox_route(id) + "/save"), &SaveSandbox { name, disk_only }).await?;
    show::either(json, &template, |it| show::line(&it.name))
}
