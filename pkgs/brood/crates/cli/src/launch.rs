//! Making what a new sandbox needs: its template, if it was given an image, and its volumes.

use crate::arguments::ImageOptions;
use crate::client::{Client, code_of, segment};
use crate::{image, resources};
use anyhow::{Result, anyhow, bail};
use brood_api::name::Name;
use brood_api::{BuildTemplate, CreateSandbox, ErrorCode, Template};

/// An image becomes a template, under a name that follows from its content. A bare name is an image only
/// once the daemon has said that it is no template, so a template costs no request but `send`'s.
pub async fn launch<T>(
    client: &Client,
    mut request: CreateSandbox,
    options: ImageOptions,
    send: impl AsyncFn(CreateSandbox) -> Result<T>,
) -> Result<T> {
    let given = request.template.clone();
    let build = async || {
        let ImageOptions { pull, kernel } = options.clone();
        let build = BuildTemplate { image: given.clone(), pull, kernel, ..Default::default() };
        image::build(client, build).await.map(|built| built.template.name)
    };
    let build_instead = async |error: anyhow::Error| {
        if !is_no_template(&error) || given.parse::<Name>().is_err() {
            return Err(error);
        }
        build().await.map_err(|cause| anyhow!("{error:#}; as an image: {cause:#}"))
    };
    let look_up = async || client.get::<Template>(&format!("/v1/templates/{}", segment(&given))).await;
    if given.contains([':', '/']) {
        request.template = build().await?;
    } else if options.kernel.is_some() {
        match look_up().await {
            Ok(_) => {
                bail!("--kernel is for an image, and {given:?} is a template, which has its kernel already")
            }
            Err(error) => request.template = build_instead(error).await?,
        }
    }
    for mount in &request.volumes {
        resources::provide_volume(client, &mount.volume).await?;
    }
    match send(request.clone()).await {
        Err(mut error) if request.template == given => {
            // The same command line may have used the key already, under the name of the image's template.
            if code_of(&error) == Some(ErrorCode::KeyInUse) {
                error = look_up().await.err().filter(is_no_template).unwrap_or(error);
            }
            request.template = build_instead(error).await?;
            send(request).await
        }
        outcome => outcome,
    }
}

fn is_no_template(error: &anyhow::Error) -> bool {
    code_of(error) == Some(ErrorCode::NotFound) && error.to_string().starts_with("there is no template")
}
