//! Listing sandboxes, with filters and in pages.

use super::sandboxes::describe;
use super::{short_name, unsupported, untagged};
use crate::api::extract::Query;
use crate::api::{Answer, Shared, Who};
use crate::daemon::Daemon;
use crate::error::{bad_request, refuse};
use crate::fleet::Peers;
use crate::keys::Caller;
use anyhow::Result;
use axum::Json;
use axum::response::{IntoResponse, Response};
use brood_api::{Sandbox, SandboxState};
use percent_encoding::percent_decode_str;
use serde_json::Value;
use std::time::SystemTime;

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

/// A page begins after an item, not at a number, so none is missed when others go meanwhile.
#[derive(Default)]
pub struct Paging {
    pub after: Option<String>,
    pub limit: Option<usize>,
    pub is_descending: bool,
    /// Whether there are items beyond those that it is given, which then fill a page.
    pub has_more: bool,
}

impl Paging {
    /// `place` is unique, visible ASCII, and gives the order.
    pub fn answer<T>(
        self,
        items: Vec<T>,
        place: impl Fn(&T) -> String,
        show: impl Fn(&T) -> Value,
    ) -> Answer<Response> {
        let limit = self.limit.unwrap_or(DEFAULT_PAGE);
        if !(1..=MAX_PAGE).contains(&limit) {
            refuse!(BadRequest, "the limit is {limit}, and must be 1 to {MAX_PAGE}");
        }
        let order = |a: &String, b: &String| if self.is_descending { b.cmp(a) } else { a.cmp(b) };
        let mut items: Vec<_> = items.into_iter().map(|item| (place(&item), item)).collect();
        items.retain(|(place, _)| self.after.as_ref().is_none_or(|after| order(place, after).is_gt()));
        items.sort_by(|a, b| order(&a.0, &b.0));
        let last = items.get(limit - 1).filter(|_| self.has_more || items.len() > limit);
        let next = last.map(|(place, _)| [("x-next-token", place.clone())]);
        let page: Vec<_> = items.iter().take(limit).map(|(_, item)| show(item)).collect();
        Ok((next, Json(page)).into_response())
    }
}

#[derive(Default)]
struct Filter {
    metadata: Vec<(String, String)>,
    states: Vec<SandboxState>,
    template: Option<String>,
    started_after: Option<SystemTime>,
}

/// A parameter may come more than once.
type Parameters = Vec<(String, String)>;

impl Filter {
    fn parse(parameters: Parameters) -> Result<(Self, Paging)> {
        let (mut filter, mut paging) = (Self::default(), Paging { is_descending: true, ..Paging::default() });
        for (name, value) in parameters {
            let wrong = || bad_request(format!("{value:?} is no value for `{name}`"));
            match (&*name, &*value) {
                (_, "") => {}
                // The SDKs encode each name and value, and then the whole as a query.
                ("metadata", _) => {
                    filter.metadata.extend(form_urlencoded::parse(value.as_bytes()).map(|(a, b)| {
                        [a, b].map(|text| percent_decode_str(&text).decode_utf8_lossy().into_owned()).into()
                    }))
                }
                ("state", _) => {
                    for state in value.split(',') {
                        let state = serde_json::from_value(state.into()).ok();
                        filter
                            .states
                            .push(state.filter(|it: &SandboxState| it.is_alive()).ok_or_else(wrong)?);
                    }
                }
                ("template", _) => filter.template = Some(untagged(&value)?.into()),
                ("startedAfter", _) => filter.started_after = Some(parse_time(&value).ok_or_else(wrong)?),
                ("order", "asc" | "desc") => paging.is_descending = value == "desc",
                ("order", _) => return Err(wrong()),
                ("limit", _) => paging.limit = Some(value.parse().map_err(|_| wrong())?),
                ("nextToken", _) => paging.after = Some(value),
                _ => return Err(unsupported(format_args!("the filter `{name}`"))),
            }
        }
        Ok((filter, paging))
    }

    fn passes(&self, caller: &Caller, sandbox: &Sandbox) -> bool {
        let started = || humantime::parse_rfc3339(&sandbox.created_at).ok();
        caller.sees(sandbox.owner.as_deref())
            && sandbox.state.is_alive()
            && (self.states.is_empty() || self.states.contains(&sandbox.state))
            && self.metadata.iter().all(|(name, value)| sandbox.metadata.get(name) == Some(value))
            && self.template.as_ref().is_none_or(|name| name == short_name(caller, &sandbox.template))
            && self.started_after.is_none_or(|time| started() >= Some(time))
    }
}

/// RFC 3339, in any zone.
fn parse_time(text: &str) -> Option<SystemTime> {
    let (local, zone) = text.split_at_checked(text.len().checked_sub("+00:00".len())?)?;
    let Some((sign @ ("+" | "-"), offset)) = zone.split_at_checked(1) else {
        return humantime::parse_rfc3339(text).ok();
    };
    let local = humantime::parse_rfc3339(&format!("{local}Z")).ok()?;
    let offset = humantime::parse_duration(&format!("{}m", offset.replacen(':', "h", 1))).ok()?;
    if sign == "+" { local.checked_sub(offset) } else { local.checked_add(offset) }
}

/// Ours and the other hosts'.
fn merged(daemon: &Daemon, caller: &Caller, filter: &Filter, mut theirs: Vec<Value>) -> Vec<Value> {
    let ours = daemon.sandboxes.list(|it| filter.passes(caller, it));
    theirs.extend(ours.iter().map(|it| describe(daemon, caller, it)));
    theirs
}

fn place(sandbox: &Value) -> String {
    ["startedAt", "sandboxID"].map(|field| sandbox[field].as_str().unwrap_or_default()).join("_")
}

pub async fn page(
    daemon: Shared,
    caller: Who,
    Query(parameters): Query<Parameters>,
    Peers { items, has_more, unanswered }: Peers,
) -> Answer<Response> {
    let (filter, paging) = Filter::parse(parameters)?;
    let page = Paging { has_more, ..paging }.answer(
        merged(&daemon, &caller, &filter, items),
        place,
        Value::clone,
    )?;
    Ok((unanswered, page).into_response())
}

/// The older form, which has no pages and no paused sandboxes.
pub async fn running(
    daemon: Shared,
    caller: Who,
    Query(parameters): Query<Parameters>,
    Peers { items, unanswered, .. }: Peers,
) -> Answer<Response> {
    let filter = Filter { states: vec![SandboxState::Running], ..Filter::parse(parameters)?.0 };
    let mut sandboxes = merged(&daemon, &caller, &filter, items);
    sandboxes.sort_by_cached_key(|it| std::cmp::Reverse(place(it)));
    Ok((unanswered, Json(sandboxes)).into_response())
}

#[test]
fn a_time_is_the_same_in_any_zone() {
    let times = ["2026-03-01T00:00:00.5Z", "2026-03-01T05:30:00.500+05:30", "2026-02-28T16:00:00.5-08:00"];
    assert_eq!(times.map(parse_time), [Some(humantime::parse_rfc3339(times[0]).unwrap()); 3]);
    assert_eq!(["", "2026-03-01", "2026-03-01T00:00:00+ab:cd", "ééééé"].map(parse_time), [None; 4]);
}
