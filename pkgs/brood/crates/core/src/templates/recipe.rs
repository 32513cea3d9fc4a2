//! A build whose steps do not come from a Dockerfile's text.

use super::template::Template;
use super::uploads::Archive;
use crate::error::Result;
use crate::state::db::BuildRecord;
use brood_dockerfile::{Config, Step};
use std::sync::Arc;

pub enum Foundation {
    /// A name in a registry.
    Image(String),
    /// One whose files are all on its root disk.
    Template(Arc<Template>),
}

/// It is given what the foundation says, and changes that to what the template is to say.
pub type Planner = dyn Fn(&mut Config) -> Result<Vec<Step>> + Send + Sync;

pub struct Recipe {
    pub foundation: Foundation,
    /// A step's `line` is its number, and 0 stands for the foundation.
    pub steps: Arc<Planner>,
    /// Tar archives, which steps copy from as from images of these names, below [`brood_image::CONTEXT_FOLDER`].
    pub archives: Vec<(String, Archive)>,
    /// The first step that is run again even if it is cached.
    pub fresh_from: Option<usize>,
    /// The id and the start that its client has been told.
    pub record: BuildRecord,
    /// The host's names for the further tags that the build gets. They have been checked, and are of its family.
    pub other_names: Vec<String>,
}
