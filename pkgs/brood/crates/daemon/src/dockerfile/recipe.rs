//! A build whose steps do not come from a Dockerfile's text.

use super::builder::Files;
use super::{Planned, at, hold, inherit, unpack};
use crate::error::{bad_request, blocking};
use crate::images::Finder;
use crate::template::Template;
use crate::uploads::Archive;
use anyhow::{Context, Result};
use brood_api::Dockerfile;
use brood_api::name::Name;
use brood_dockerfile::{Base, Config, Plan, Stage, Step};
use brood_image::Extras;
use std::sync::Arc;

/// The name of the foundation among a build's images.
const FOUNDATION: &str = "";

pub enum Foundation {
    /// In a registry.
    Image(String),
    /// One whose files are all on its root disk.
    Template(Arc<Template>),
}

/// Given what the foundation says, which it changes to what the template is to say.
pub type Planner = dyn Fn(&mut Config) -> Result<Vec<Step>> + Send + Sync;

pub struct Recipe {
    pub foundation: Foundation,
    /// A step's `line` is its number, and 0 stands for the foundation.
    pub steps: Arc<Planner>,
    /// Tar archives, which steps copy from as from images of these names, below [`brood_image::CONTEXT_FOLDER`].
    pub archives: Vec<(String, Archive)>,
    /// The first step that is run again even if it is cached.
    pub fresh_from: Option<usize>,
}

impl Recipe {
    pub(super) async fn plan<'a>(&self, finder: &'a Finder<'_>, options: &Dockerfile) -> Result<Planned<'a>> {
        let (mut config, found) = match &self.foundation {
            Foundation::Image(text) => {
                let name: Name = text.parse().map_err(bad_request)?;
                let credential = options.credentials.get(&name.registry).cloned();
                let found =
                    finder.in_registry(&name, text, credential).await.with_context(|| at(finder, 0))?;
                let config = inherit(found.image.config().clone(), found.image.extras().clone());
                (config, vec![(0, FOUNDATION.into(), found)])
            }
            Foundation::Template(template) => {
                let extras = Extras { notes: template.spec.notes.clone(), ..Extras::default() };
                (inherit(template.spec.config.clone(), extras), Vec::new())
            }
        };
        let planner = self.steps.clone();
        let (steps, config) = blocking(move || Ok((planner(&mut config)?, config))).await?;
        let stage = Stage { line: 0, base: Base::Image(FOUNDATION.into()), steps, config };
        Ok((Plan { stages: vec![stage], warnings: Vec::new() }, found))
    }

    /// Those that no registry has, by name.
    pub(super) async fn disks(&self, finder: &Finder<'_>) -> Result<Vec<(String, Files)>> {
        let mut disks = Vec::new();
        if let Foundation::Template(template) = &self.foundation {
            disks.push((FOUNDATION.into(), hold(finder, &template.spec.image_id)));
        }
        for (name, archive) in &self.archives {
            let (files, _) = unpack(finder, Some(&archive.file)).await?;
            // It may be far larger than the archive, and is held to the end.
            (finder.job.charge)(files.root.path.metadata()?.len())?;
            disks.push((name.clone(), files));
        }
        Ok(disks)
    }
}
