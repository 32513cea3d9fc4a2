//! Listing sandboxes, with filters and in pages.

use super::errors::unsupported;
use super::messages::sandboxes::ListedSandbox;
use super::names::is_meant_by;
use super::paging::Paging;
use super::sandboxes::summary;
use crate::http::extract::Query;
use crate::http::{Answer, Peers, SharedCore, Who};
use axum::Json;
use axum::response::{IntoResponse, Response};
use brood_api::SandboxState;
use brood_core::host::keys::Caller;
use brood_core::sandbox::{Sandbox, describe};
use brood_core::{Core, Error, Result};
use percent_encoding::percent_decode_str;
use std::time::SystemTime;

#[derive(Default)]
struct Filter {
    metadata: Vec<(String, String)>,
    states: Vec<SandboxState>,
    template: Option<String>,
    started_after: Option<SystemTime>,
}

/// The query is read as pairs, because a parameter may come more than once.
type Parameters = Vec<(String, String)>;

impl Filter {
    fn parse(parameters: Parameters) -> Result<(Self, Paging)> {
        let mut filter = Self::default();
        let mut paging = Paging { is_descending: true, ..Paging::default() };
        for (name, value) in parameters {
            let wrong = || Error::bad_request(format!("{value:?} is no value for `{name}`"));
            match (&*name, &*value) {
                (_, "") => {}
                ("metadata", _) => filter.metadata.extend(parse_metadata(&value)),
                ("state", _) => {
                    for state in value.split(',') {
                        filter.states.push(match state {
                            "running" => SandboxState::Running,
                            "paused" => SandboxState::Paused,
                            _ => return Err(wrong()),
                        });
                    }
                }
                ("template", _) => filter.template = Some(value),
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
        let profile = &sandbox.profile;
        let started = || humantime::parse_rfc3339(&profile.created_at).ok();
        caller.sees(sandbox.owner())
            && sandbox.is_alive()
            && (self.states.is_empty() || self.states.contains(&sandbox.state()))
            && self.metadata.iter().all(|(name, value)| profile.metadata.get(name) == Some(value))
            && self.template.as_ref().is_none_or(|name| is_meant_by(name, caller, &profile.template))
            && self.started_after.is_none_or(|time| started() >= Some(time))
    }
}

/// Decodes twice, because the SDKs encode each name and value, and then the whole as a query.
fn parse_metadata(query: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    form_urlencoded::parse(query.as_bytes()).map(|(name, value)| (decode(&name), decode(&value))).collect()
}

/// Reads an RFC 3339 time in any zone. `humantime` alone reads only UTC.
fn parse_time(text: &str) -> Option<SystemTime> {
    let (local, zone) = text.split_at_checked(text.len().checked_sub("+00:00".len())?)?;
    let Some((sign @ ("+" | "-"), offset)) = zone.split_at_checked(1) else {
        return humantime::parse_rfc3339(text).ok();
    };
    let local = humantime::parse_rfc3339(&format!("{local}Z")).ok()?;
    let offset = humantime::parse_duration(&format!("{}m", offset.replacen(':', "h", 1))).ok()?;
    if sign == "+" { local.checked_sub(offset) } else { local.checked_add(offset) }
}

/// Returns this host's sandboxes that pass the filter. The other hosts have filtered theirs already.
fn local(core: &Core, caller: &Caller, filter: &Filter) -> Vec<ListedSandbox> {
    let sandboxes = core.sandboxes.registry.list(|sandbox| filter.passes(caller, sandbox));
    sandboxes
        .iter()
        .map(|sandbox| ListedSandbox::Local(Box::new(summary(core, caller, &describe(sandbox)))))
        .collect()
}

pub async fn page(
    core: SharedCore,
    caller: Who,
    Query(parameters): Query<Parameters>,
    peers: Peers,
) -> Answer<Response> {
    let (filter, mut paging) = Filter::parse(parameters)?;
    paging.has_more = peers.has_more;
    let remote = peers.items.into_iter().map(ListedSandbox::Remote);
    let sandboxes = remote.chain(local(&core, &caller, &filter));
    let page = paging.answer(sandboxes.map(|sandbox| (sandbox.position(), sandbox)).collect())?;
    Ok((peers.unanswered, page).into_response())
}

/// Answers the older route, which has no pages and no paused sandboxes.
pub async fn running(
    core: SharedCore,
    caller: Who,
    Query(parameters): Query<Parameters>,
    peers: Peers,
) -> Answer<Response> {
    let (mut filter, _) = Filter::parse(parameters)?;
    filter.states = vec![SandboxState::Running];
    let remote = peers.items.into_iter().map(ListedSandbox::Remote);
    let mut sandboxes: Vec<_> = remote.chain(local(&core, &caller, &filter)).collect();
    sandboxes.sort_by_cached_key(|sandbox| std::cmp::Reverse(sandbox.position()));
    Ok((peers.unanswered, Json(sandboxes)).into_response())
}

#[test]
fn a_filter_takes_only_living_states_and_decodes_its_metadata_twice() {
    let parse =
        |name: &str, value: &str| Filter::parse(vec![(name.into(), value.into())]).map(|(filter, _)| filter);
    assert_eq!(
        parse("state", "running,paused").unwrap().states,
        [SandboxState::Running, SandboxState::Paused]
    );
    assert_eq!(parse("state", "ended").err().unwrap().to_string(), "\"ended\" is no value for `state`");
    assert_eq!(parse("metadata", "a%2520b=c%2526d").unwrap().metadata, [("a b".into(), "c&d".into())]);
}

#[test]
fn a_time_is_the_same_in_any_zone() {
    let times = ["2026-03-01T00:00:00.5Z", "2026-03-01T05:30:00.500+05:30", "2026-02-28T16:00:00.5-08:00"];
    assert_eq!(times.map(parse_time), [Some(humantime::parse_rfc3339(times[0]).unwrap()); 3]);
    assert_eq!(["", "2026-03-01", "2026-03-01T00:00:00+ab:cd", "ééééé"].map(parse_time), [None; 4]);
}
