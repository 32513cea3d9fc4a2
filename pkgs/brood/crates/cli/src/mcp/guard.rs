//! What a model may touch. On the unix socket we are an admin, so the daemon would refuse it nothing.

use super::{Server, milliseconds};
use crate::client::{code_of, sandbox_route, segment};
use crate::image;
use anyhow::{Result, bail, ensure};
use brood_api::reference::Location;
use brood_api::{BuildTemplate, Env, ErrorCode, Sandbox};
use std::num::NonZeroU32;
use tokio::sync::MutexGuard;

/// The entry of a sandbox's metadata that holds the scope. Forks inherit it.
const MARK: &str = "brood.mcp";

impl Server {
    pub(super) fn mark(&self) -> Env {
        [(MARK.into(), self.options.scope.clone())].into()
    }

    /// Any key can put the mark on a sandbox of its own, but what the unix socket makes has no owner.
    fn is_ours(&self, sandbox: &Sandbox) -> bool {
        sandbox.metadata.get(MARK) == Some(&self.options.scope)
            && (self.client.is_remote() || sandbox.owner.is_none())
    }

    /// The route of one of our sandboxes. Another's gets the same answer as one that does not exist.
    pub(super) async fn route(&self, id: &str) -> Result<String> {
        let route = sandbox_route(id);
        match self.client.get::<Sandbox>(&route).await {
            Ok(sandbox) if self.is_ours(&sandbox) => Ok(route),
            Err(error) if code_of(&error) != Some(ErrorCode::NotFound) => Err(error),
            _ => bail!("there is no sandbox {id:?}; see list_sandboxes, or use create_sandbox"),
        }
    }

    pub(super) async fn ours(&self) -> Result<Vec<Sandbox>> {
        let filter = segment(&format!("{MARK}={}", self.options.scope));
        let mut all: Vec<Sandbox> = self.client.get(&format!("/v1/sandboxes?metadata={filter}")).await?;
        all.retain(|sandbox| self.is_ours(sandbox));
        Ok(all)
    }

    /// Room for more sandboxes, for as long as the guard is held.
    pub(super) async fn admit(&self, count: usize) -> Result<MutexGuard<'_, ()>> {
        let turn = self.admission.lock().await;
        let alive = self.ours().await?.len();
        let most = self.options.max_sandboxes;
        ensure!(
            alive + count <= most,
            "you have {alive} sandboxes, and {count} more would pass the limit of {most}; destroy some first"
        );
        Ok(turn)
    }

    /// In milliseconds.
    pub(super) fn lifetime(&self, seconds: Option<NonZeroU32>) -> Result<u64> {
        let most = self.options.max_timeout;
        let lifetime = seconds.map_or(self.options.timeout.min(most), milliseconds);
        ensure!(lifetime <= most, "timeout_seconds can be at most {}", most / 1000);
        Ok(lifetime)
    }

    /// The name of the template to start from. An image is made into one.
    pub(super) async fn template(&self, template: Option<String>, image: Option<String>) -> Result<String> {
        match (template, image) {
            (None, None) => Ok(self.options.template.clone()),
            (Some(_), Some(_)) => bail!("give template or image, not both"),
            (Some(name), None) => {
                // With `NAME@KEY` an admin reaches the templates of every key.
                ensure!(
                    !name.contains(['@', ':', '/']),
                    "{name:?} is not a template's name; an image goes in image"
                );
                Ok(name)
            }
            (None, Some(image)) => {
                check_image(&image, &self.options.registries)?;
                let build = BuildTemplate { image, ..Default::default() };
                Ok(image::build(&self.client, build).await?.template.name)
            }
        }
    }
}

/// The host does the pull, from outside any sandbox's network policy, so the model does not choose from where.
fn check_image(image: &str, registries: &[String]) -> Result<()> {
    match image.parse().map_err(anyhow::Error::msg)? {
        // An upload's id reads as a tag.
        Location::Registry(name) if !image.starts_with("upload:") => {
            let registry = name.registry;
            ensure!(
                registries.contains(&registry),
                "images from {registry} are not allowed; the user can add it to `brood mcp --registries`"
            );
            Ok(())
        }
        _ => bail!("{image:?} is on the host; name an image in a registry, such as python:3.13"),
    }
}

#[test]
fn only_images_of_the_listed_registries_pass() {
    let passes = |image| check_image(image, &["docker.io".into(), "example.com:5000".into()]).is_ok();
    for image in ["alpine", "python:3.13", "docker.io/library/redis", "example.com:5000/a/b:c"] {
        assert!(passes(image), "{image}");
    }
    for image in
        ["", "oci:a", "oci-archive:/a", "docker-archive:a", "upload:0a", "example.com/a", "localhost/a"]
    {
        assert!(!passes(image), "{image}");
    }
}
