//! What outlives sandboxes: templates, pools, volumes and keys.

use crate::arguments::{KeyAction, PoolAction, TemplateAction, VolumeAction};
use crate::client::{Body, Client, code_of, segment};
use crate::{image, show};
use anyhow::{Context, Result};
use brood_api::{ApiKey, BuildTemplate, CreateKey, CreateVolume, ErrorCode, Pool, SetPool, Template, Volume};
use hyper::Method;

pub async fn remove(client: &Client, collection: &str, names: &[String], force: bool) -> Result<u8> {
    crate::process::act_on_each(names, async |name| {
        client.delete(&format!("/v1/{collection}/{}", segment(name)), force).await
    })
    .await
}

pub async fn template(client: &Client, action: TemplateAction) -> Result<u8> {
    match action {
        TemplateAction::Build {
            name,
            image,
            dockerfile,
            options,
            startup,
            vcpus,
            memory,
            disk,
            env,
            network,
            json,
        } => {
            let request = BuildTemplate {
                name: Some(name),
                image: image.unwrap_or_default(),
                pull: options.pull,
                credential: None,
                dockerfile: None,
                kernel: options.kernel,
                rehearse: startup.rehearsals(),
                startup: startup.request(),
                vcpus,
                memory_mib: memory,
                disk_mib: disk,
                env: env.resolve()?,
                network: network.policy().unwrap_or_default(),
            };
            let built = match dockerfile.request() {
                Some((dockerfile, file, context)) => {
                    let request = BuildTemplate { dockerfile: Some(dockerfile), ..request };
                    image::build_dockerfile(client, request, &file, &context).await?
                }
                None => image::build(client, request).await?,
            };
            show::either(json, &built, show::built)?;
        }
        TemplateAction::Ls { json } => {
            let templates: Vec<Template> = client.get("/v1/templates").await?;
            show::either(json, &templates, |all| show::templates(all))?;
        }
        TemplateAction::Rm { names } => return remove(client, "templates", &names, false).await,
    }
    Ok(0)
}

pub async fn pool(client: &Client, action: PoolAction) -> Result<()> {
    match action {
        PoolAction::Set { name, sizes, json } => {
            let path = format!("/v1/pools/{}", segment(&name));
            let pool: Pool = client.call(Method::PUT, &path, &SetPool::from(sizes)).await?;
            show::either(json, &pool, |pool| show::pools(std::slice::from_ref(pool)))
        }
        PoolAction::Ls { json } => {
            show::either(json, &client.get::<Vec<Pool>>("/v1/pools").await?, |all| show::pools(all))
        }
    }
}

pub async fn volume(client: &Client, action: VolumeAction) -> Result<u8> {
    match action {
        VolumeAction::Create { name, size, json } => {
            show::either(json, &create_volume(client, name, size).await?, |it| show::line(&it.name))?;
        }
        VolumeAction::Ls { json, quiet } => {
            let volumes: Vec<Volume> = client.get("/v1/volumes").await?;
            show::either(json, &volumes, |all| match quiet {
                true => all.iter().map(|it| show::line(&it.name)).collect(),
                false => show::volumes(all),
            })?;
        }
        VolumeAction::Rm { names, force } => return remove(client, "volumes", &names, force).await,
    }
    Ok(0)
}

async fn create_volume(client: &Client, name: String, size_mib: Option<u32>) -> Result<Volume> {
    client.call(Method::POST, "/v1/volumes", &CreateVolume { name, size_mib }).await
}

/// Creates the volume if it is missing.
pub async fn provide_volume(client: &Client, name: &str) -> Result<()> {
    match client.get::<Volume>(&format!("/v1/volumes/{}", segment(name))).await {
        Err(error) if code_of(&error) == Some(ErrorCode::NotFound) => {}
        found => return found.map(drop),
    }
    match create_volume(client, name.into(), None).await {
        // Another client made it meanwhile.
        Err(error) if code_of(&error) == Some(ErrorCode::Conflict) => Ok(()),
        made => made.map(drop).with_context(|| format!("cannot create the volume {name:?}")),
    }
}

pub async fn key(client: impl Fn() -> Result<Client>, action: KeyAction) -> Result<u8> {
    match action {
        KeyAction::Generate { json } => crate::fleet::generate_key(json)?,
        KeyAction::Create { name, admin, quotas, take_over, json } => {
            let request = CreateKey { name, admin, quotas: quotas.into(), take_over };
            show_secret(client()?.call(Method::POST, "/v1/keys", &request).await?, json)?;
        }
        KeyAction::Rotate { name, json } => {
            let path = format!("/v1/keys/{}/rotate", segment(&name));
            show_secret(client()?.exchange(Method::POST, &path, Body::empty()).await?, json)?;
        }
        KeyAction::Ls { json } => {
            show::either(json, &client()?.get::<Vec<ApiKey>>("/v1/keys").await?, |all| show::keys(all))?;
        }
        KeyAction::Revoke { names } => return remove(&client()?, "keys", &names, false).await,
    }
    Ok(0)
}

fn show_secret(key: ApiKey, json: bool) -> Result<()> {
    let secret = key.secret.as_deref().context("the daemon's answer lacks the key")?;
    show::either(json, &key, |_| show::line(secret))
}
