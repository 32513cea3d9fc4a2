//! Reading the Compose file, and showing what is wrong with it.

use super::plan;
use crate::show;
use anyhow::{Result, anyhow, bail};
use brood_compose::{Problems, Project};

pub fn load(options: brood_compose::Options, services: &[String]) -> Result<Project> {
    let options = brood_compose::Options { services: services.into(), ..options };
    let project = brood_compose::load(&options).map_err(list_problems)?;
    for (name, service) in &project.services {
        if let Some(Err(error)) = service.stop_signal.as_deref().map(plan::stop_signal) {
            bail!("services.{name}.stop_signal: {error}");
        }
    }
    for warning in &project.warnings {
        show::notice(warning);
    }
    Ok(project)
}

pub fn name(options: &brood_compose::Options) -> Result<String> {
    brood_compose::name(options).map_err(list_problems)
}

/// One problem becomes the error. Several are printed, a line each, and the error counts them.
pub fn list_problems(problems: Problems) -> anyhow::Error {
    if problems.0.len() == 1 {
        return problems.into();
    }
    for problem in &problems.0 {
        show::notice(problem);
    }
    anyhow!("the Compose file has {} problems", problems.0.len())
}
