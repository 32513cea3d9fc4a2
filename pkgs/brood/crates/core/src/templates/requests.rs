//! What clients can ask of templates, held to their keys' rights and quotas.

use super::build::shape_of;
use super::changes::{Author, Templates};
use super::dockerfile;
use super::job::BuildJob;
use super::progress::BuildProgress;
use super::recipe::Recipe;
use super::template::Template;
use crate::error::Result;
use crate::host::keys::Caller;
use crate::host::policy;
use crate::host::quotas::Amounts;
use crate::refuse;
use crate::state::names::owner_of;
use crate::support::to_completion;
use brood_api::{BuildTemplate, Built, Network, SetPool};
use std::sync::Arc;

/// Starts the build at once. It goes on if the result is dropped, and only `progress` can cancel it.
pub fn build(
    templates: &Arc<Templates>,
    caller: Caller,
    request: BuildTemplate,
    recipe: Option<Recipe>,
    progress: BuildProgress,
) -> impl Future<Output = Result<Built>> + use<> {
    let task = tokio::spawn(check_and_build(templates.clone(), caller, request, recipe, progress));
    async move { task.await? }
}

async fn check_and_build(
    templates: Arc<Templates>,
    caller: Caller,
    mut request: BuildTemplate,
    recipe: Option<Recipe>,
    progress: BuildProgress,
) -> Result<Built> {
    templates.host.capacity.check_open()?;
    policy::check(&request.network, &Network::default(), caller.is_admin())?;
    request.name = request.name.map(|name| caller.qualify(&name));
    // The image's own programs run before the snapshot, in a VM of the template's size.
    let mut largest_vm = shape_of(&request);
    let mut reference = &*request.image;
    if let Some(options) = &request.dockerfile {
        dockerfile::check(&request, options, caller.is_admin())?;
        // The steps' VMs come one at a time, and before the template's.
        let step_vm = dockerfile::shape_of(options);
        largest_vm.vcpus = largest_vm.vcpus.max(step_vm.vcpus);
        largest_vm.memory_mib = largest_vm.memory_mib.max(step_vm.memory_mib);
        reference = options.context.as_deref().unwrap_or_default();
    }
    let upload = templates.uploads.take(reference)?;
    let is_new = request.name.as_ref().is_none_or(|name| !templates.catalog.has(name));
    let other_names = recipe.iter().flat_map(|recipe| &recipe.other_names);
    let new_tags = other_names.filter(|name| !templates.catalog.has(name)).count();
    let estimate = Amounts {
        templates: u64::from(is_new) + u64::try_from(new_tags)?,
        vcpus: largest_vm.vcpus.into(),
        memory_mib: largest_vm.memory_mib.into(),
        // The size of the archive stands in for that of the root disk, which is not known yet.
        storage_mib: match &upload {
            Some(upload) => upload.file.metadata()?.len() >> 20,
            None => 0,
        },
        ..Amounts::default()
    };
    let mut job = BuildJob::new(request, &caller, progress, &templates.ledger);
    job.upload = upload;
    job.recipe = recipe;
    job.reserve(estimate)?;
    templates.build(job, Author::Api).await
}

pub async fn remove(templates: &Arc<Templates>, caller: &Caller, name: &str) -> Result<()> {
    let name = templates.catalog.name_for(caller, name)?;
    if !caller.sees(owner_of(&name)) {
        templates.catalog.get(&name)?;
        refuse!(Forbidden, "all keys share the template {name}, so removing it takes an admin key");
    }
    let templates = templates.clone();
    to_completion(async move { templates.remove(&name, Author::Api).await }).await
}

/// Changes those of a pool's sizes that are given. Returns the template and all of its pool's sizes.
pub async fn set_pool(
    templates: &Arc<Templates>,
    name: String,
    sizes: SetPool,
) -> Result<(Arc<Template>, SetPool)> {
    let templates = templates.clone();
    to_completion(async move { templates.set_pool(&name, sizes).await }).await
}
