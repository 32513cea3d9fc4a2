//! Giving tags to a build, and taking them away.
//!
//! A tag is a template with the same spec as the one that it was given to. So the two share their files, and the tag
//! keeps those when the other is built again. Backups, quotas and pools treat it like any template.

use super::catalog::{Entry, unknown};
use super::changes::{Author, Templates};
use crate::clock;
use crate::error::Result;
use crate::host::keys::Caller;
use crate::refuse;
use crate::state::db::{BuildRecord, TemplateRow};
use crate::state::names::{DEFAULT_TAG, check_tag, family_of, owner_of, with_tag};
use crate::support::to_completion;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

/// How many tags one request may name.
const MAX_TAGS: usize = 64;

/// Returns the names of the templates that are these tags of a family.
pub fn names_of(family: &str, tags: &BTreeSet<String>) -> Result<Vec<String>> {
    if !(1..=MAX_TAGS).contains(&tags.len()) {
        refuse!(BadRequest, "a request names 1 to {MAX_TAGS} tags");
    }
    let mut names = Vec::new();
    for tag in tags {
        check_tag(tag)?;
        names.push(with_tag(family, tag));
    }
    Ok(names)
}

/// Points the tags at the build that `target` names now, and returns that build's id.
pub async fn assign(
    templates: &Arc<Templates>,
    caller: &Caller,
    target: &str,
    tags: &BTreeSet<String>,
) -> Result<String> {
    let target = templates.catalog.name_for(caller, target)?;
    let family = family_of(&target);
    check_owner(templates, caller, &family)?;
    let names = names_of(&family, tags)?;
    let templates = templates.clone();
    to_completion(async move {
        let _writing = templates.writing.lock().await;
        let entry = templates.catalog.get(&target)?;
        // The configuration gives it secrets and limits by its name, which a tag would lack.
        if entry.declared {
            refuse!(Declared, "the template {target} is declared in the configuration, and cannot have tags");
        }
        let record = BuildRecord { named_at: clock::timestamp(Duration::ZERO), ..entry.build() };
        let id = record.id.clone();
        let build = TemplateRow { build: Some(record), pool: None, ..entry.row() };
        templates.put_build(build, &names, Author::Api).await?;
        Ok(id)
    })
    .await
}

/// Passes over tags that the template does not have. A build goes with its last tag.
pub async fn remove(
    templates: &Arc<Templates>,
    caller: &Caller,
    name: &str,
    tags: &BTreeSet<String>,
) -> Result<()> {
    if tags.contains(DEFAULT_TAG) {
        refuse!(BadRequest, "the tag {DEFAULT_TAG:?} cannot be removed; delete the template");
    }
    let family = templates.catalog.family_for(caller, name)?;
    let names = names_of(&family, tags)?;
    remove_those(templates, caller, family, move |mut entries| {
        entries.retain(|entry| names.contains(&entry.template.name));
        Ok(entries)
    })
    .await
}

/// Removes a template with all its tags. A saved one cannot be built again, so it goes only if it is named exactly, and
/// then alone.
pub async fn remove_family(templates: &Arc<Templates>, caller: &Caller, name: &str) -> Result<()> {
    let family = templates.catalog.family_for(caller, name)?;
    remove_those(templates, caller, family.clone(), move |entries| {
        let (saved, built): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| entry.template.spec.saved.is_some());
        match saved.into_iter().find(|entry| entry.template.name == family) {
            Some(named) => Ok(vec![named]),
            None if built.is_empty() => Err(unknown(&family)),
            None => Ok(built),
        }
    })
    .await
}

async fn remove_those(
    templates: &Arc<Templates>,
    caller: &Caller,
    family: String,
    choose: impl FnOnce(Vec<Entry>) -> Result<Vec<Entry>> + Send + 'static,
) -> Result<()> {
    check_owner(templates, caller, &family)?;
    let templates = templates.clone();
    to_completion(async move {
        let _writing = templates.writing.lock().await;
        // The name without a tag comes first if it is declared, so that refusal leaves all as it was.
        for entry in choose(templates.catalog.family(&family))? {
            templates.delete(&entry.template.name, Author::Api).await?;
        }
        Ok(())
    })
    .await
}

fn check_owner(templates: &Templates, caller: &Caller, family: &str) -> Result<()> {
    if templates.catalog.family(family).is_empty() {
        return Err(unknown(family));
    }
    if !caller.sees(owner_of(family)) {
        refuse!(Forbidden, "all keys share the template {family}, so changing it takes an admin key");
    }
    Ok(())
}
