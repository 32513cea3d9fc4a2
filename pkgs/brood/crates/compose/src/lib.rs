//! Reads a Compose file into the services of a project.
//!
//! `files` finds the files and the variables. Each file goes through `yaml`, `variables` and `merge` into one tree,
//! from which `project` takes the chosen services.

mod env_file;
mod field;
mod files;
mod machine;
mod merge;
mod model;
mod networks;
mod options;
mod ports;
mod project;
mod service;
mod text_file;
mod values;
mod variables;
mod volumes;
mod yaml;

pub use model::{Build, Condition, Dependency, Health, Project, Service, Volume};
pub use options::{Options, Problems};

use files::Sources;

pub fn load(options: &Options) -> Result<Project, Problems> {
    let mut sources = Sources::find(options)?;
    let documents = sources.documents()?;
    let name = sources.name(options, || Ok(documents.clone()))?;
    sources.variables.values.insert("COMPOSE_PROJECT_NAME".into(), name.clone());
    let tree = sources.merged(documents).map_err(Problems)?;
    project::read(name, &tree, &sources, options).map_err(Problems)
}

/// It reads no more than it must, so that a project can be taken down whatever has become of its file.
pub fn name(options: &Options) -> Result<String, Problems> {
    if let Some(name) = &options.name {
        return Ok(files::check_name(name)?);
    }
    let sources = Sources::find(options)?;
    Ok(sources.name(options, || sources.documents())?)
}

/// The top-level volumes, whatever the services say. There are none without a file.
pub fn declared_volumes(options: &Options, project: &str) -> Result<Vec<Volume>, Problems> {
    let mut sources = Sources::find(options)?;
    if sources.files.is_empty() {
        return Ok(Vec::new());
    }
    sources.variables.values.insert("COMPOSE_PROJECT_NAME".into(), project.into());
    let parts = sources.documents()?.into_iter().map(|it| serde_json::json!({ "volumes": it["volumes"] }));
    let tree = sources.merged(parts.collect()).map_err(Problems)?;
    let report = field::Report::default();
    let volumes = volumes::declared(&field::Field::root(&tree, &report).get("volumes"), project);
    let errors = report.errors.take();
    if errors.is_empty() { Ok(volumes.into_values().collect()) } else { Err(Problems(errors)) }
}
