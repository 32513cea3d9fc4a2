//! Finding and removing templates, and listing those that are snapshots of sandboxes.

use super::listing::Paging;
use super::{short_name, untagged};
use crate::api::extract::{Path, Query};
use crate::api::{Answer, Shared, Who};
use crate::keys::{Caller, owner_of};
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};

pub fn as_snapshot(caller: &Caller, name: &str) -> Value {
    let name = short_name(caller, name);
    json!({"snapshotID": name, "names": [name]})
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
    limit: Option<usize>,
    next_token: Option<String>,
}

pub async fn snapshots(daemon: Shared, caller: Who, Query(filter): Query<Filter>) -> Answer<Response> {
    let name = filter.name.as_deref().map(untagged).transpose()?;
    let mut all: Vec<_> = daemon.templates.all().into_iter().map(|entry| entry.template).collect();
    all.retain(|it| {
        it.spec.saved.is_some()
            && caller.sees(owner_of(&it.name))
            && name.is_none_or(|name| name == short_name(&caller, &it.name))
            && filter.sandbox.as_deref().is_none_or(|id| it.origin.strip_prefix("sandbox:") == Some(id))
    });
    let paging = Paging { after: filter.next_token, limit: filter.limit, ..Paging::default() };
    paging.answer(all, |it| it.name.clone(), |it| as_snapshot(&caller, &it.name))
}

pub async fn find(daemon: Shared, caller: Who, Path(name): Path<String>) -> Answer<Json<Value>> {
    let name = daemon.templates.name_for(&caller, untagged(&name)?)?;
    daemon.templates.get(&name)?;
    Ok(Json(json!({"templateID": short_name(&caller, &name), "public": owner_of(&name).is_none()})))
}

pub async fn remove(daemon: Shared, caller: Who, Path(name): Path<String>) -> Answer<StatusCode> {
    tokio::spawn(async move { daemon.templates.remove_for(&caller, untagged(&name)?).await }).await??;
    Ok(StatusCode::NO_CONTENT)
}
