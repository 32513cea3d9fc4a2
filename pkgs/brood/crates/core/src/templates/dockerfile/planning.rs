//! From a Dockerfile's text, or from a recipe, to a plan and the images that it needs.

use super::files::{Files, hold, unpack};
use crate::error::{Context, Error, Result};
use crate::support::blocking;
use crate::templates::images::{Finder, Found};
use crate::templates::recipe::{Foundation, Recipe};
use brood_api::name::Name;
use brood_api::{Dockerfile, ErrorCode};
use brood_dockerfile::{Base, Plan, Stage};
use brood_image::{Config, Extras};
use std::collections::BTreeMap;

/// The name of a recipe's foundation among a build's images.
const FOUNDATION: &str = "";

/// Says where in the build something went wrong.
pub fn at(finder: &Finder, line: usize) -> String {
    match (&finder.job.recipe, line) {
        (None, _) => format!("Dockerfile line {line}"),
        (Some(_), 0) => "the base".into(),
        (Some(_), _) => format!("step {line}"),
    }
}

/// A plan with the images that it names, each after its line and its name.
type Planned<'a> = (Plan, Vec<(usize, String, Found<'a>)>);

/// Plans a Dockerfile. All that its text can get wrong shows before a layer is pulled.
pub async fn plan_text<'a>(finder: &'a Finder<'_>, options: &Dockerfile) -> Result<Planned<'a>> {
    let given = options.clone();
    let refusal = |error| Error::new(ErrorCode::BadRequest, error);
    let (given, parsed, named) = blocking(move || {
        let parsed = brood_dockerfile::Dockerfile::parse(&given.text).map_err(refusal)?;
        let named = parsed.images(&given.args, given.target.as_deref()).map_err(refusal)?;
        Ok((given, parsed, named))
    })
    .await?;
    let mut configs = BTreeMap::new();
    let mut all = Vec::new();
    for (line, text) in named {
        let name: Name = text.parse().map_err(Error::bad_request).with_context(|| at(finder, line))?;
        let credential = options.credentials.get(&name.registry).cloned();
        let found = finder.in_registry(&name, &text, credential).await.with_context(|| at(finder, line))?;
        configs.insert(text.clone(), inherit(found.image.config().clone(), found.image.extras().clone()));
        all.push((line, text, found));
    }
    let plan = blocking(move || parsed.plan(&given.args, given.target.as_deref(), &configs).map_err(refusal));
    Ok((plan.await?, all))
}

fn inherit(config: Config, Extras { shell, on_build, notes }: Extras) -> brood_dockerfile::Config {
    let Config { user, env, entrypoint, cmd, working_dir } = config;
    brood_dockerfile::Config { user, env, entrypoint, cmd, working_dir, shell, on_build, notes }
}

pub async fn plan_recipe<'a>(
    recipe: &Recipe,
    finder: &'a Finder<'_>,
    options: &Dockerfile,
) -> Result<Planned<'a>> {
    let (mut config, found) = match &recipe.foundation {
        Foundation::Image(text) => {
            let name: Name = text.parse().map_err(Error::bad_request)?;
            let credential = options.credentials.get(&name.registry).cloned();
            let found = finder.in_registry(&name, text, credential).await.with_context(|| at(finder, 0))?;
            let config = inherit(found.image.config().clone(), found.image.extras().clone());
            (config, vec![(0, FOUNDATION.into(), found)])
        }
        Foundation::Template(template) => {
            let extras = Extras { notes: template.spec.notes.clone(), ..Extras::default() };
            (inherit(template.spec.config.clone(), extras), Vec::new())
        }
    };
    let planner = recipe.steps.clone();
    let (steps, config) = blocking(move || Ok((planner(&mut config)?, config))).await?;
    let stage = Stage { line: 0, base: Base::Image(FOUNDATION.into()), steps, config };
    Ok((Plan { stages: vec![stage], warnings: Vec::new() }, found))
}

/// Holds or makes those of a recipe's root disks that no registry has, and returns each after its name.
pub async fn disks_of_recipe(recipe: &Recipe, finder: &Finder<'_>) -> Result<Vec<(String, Files)>> {
    let mut disks = Vec::new();
    if let Foundation::Template(template) = &recipe.foundation {
        disks.push((FOUNDATION.into(), hold(finder, &template.spec.image_id)));
    }
    for (name, archive) in &recipe.archives {
        let (files, _) = unpack(finder, Some(&archive.file)).await?;
        // It may be far larger than the archive, and is held to the end.
        finder.job.charge(files.root.path.metadata()?.len())?;
        disks.push((name.clone(), files));
    }
    Ok(disks)
}
