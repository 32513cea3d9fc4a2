//! What takes room on the host, for people.

use super::objects::size;
use super::table::{headed, table};
use super::text::{line, short};
use brood_api::{Collected, DiskItem, Restored, Unclaimed};
use std::cmp::Reverse;

pub fn disk(items: &[DiskItem]) -> String {
    let mut items = Vec::from_iter(items);
    items.sort_by_key(|it| (it.kind, Reverse(it.bytes)));
    let rows = headed(["KIND", "NAME", "SIZE", "HELD BY"], &items, |it| {
        let holders = match it.holders.is_empty() {
            true => "nothing: `brood gc` removes it".into(),
            false => it.holders.join(", "),
        };
        [it.kind.to_string(), short(&it.name), size(it.bytes), holders]
    });
    let kinds = items.chunk_by(|a, b| a.kind == b.kind);
    let kinds = kinds.map(|same| [same[0].kind.to_string(), total(same.iter().copied())]);
    let sums = [
        ["total".into(), total(items.iter().copied())],
        ["held by nothing".into(), total(items.iter().copied().filter(|it| it.holders.is_empty()))],
    ];
    format!("{rows}\n{}", table(kinds.chain(sums)))
}

pub fn collected(Collected { templates, removed }: &Collected) -> String {
    let templates = templates.iter().map(|name| line(&format!("removed template {name}")));
    let items = removed
        .iter()
        .map(|it| line(&format!("removed {} {} ({})", it.kind, short(&it.name), size(it.bytes))));
    templates.chain(items).chain([format!("freed {}\n", total(removed.iter()))]).collect()
}

pub fn unclaimed(all: &[Unclaimed]) -> String {
    headed(["NAME", "WHAT", "OWNER", "SIZE"], all, |it| {
        let subject = it.subject.clone().unwrap_or_else(|| "files with no record".into());
        [it.name.clone(), subject, it.owner.clone().unwrap_or_default(), size(it.bytes)]
    })
}

pub fn restored(Restored { keys, volumes, templates, sandboxes }: &Restored) -> String {
    let kinds = [("key", keys), ("volume", volumes), ("template", templates), ("sandbox", sandboxes)];
    let lines =
        kinds.into_iter().flat_map(|(kind, names)| names.iter().map(move |name| format!("{kind} {name}")));
    lines.map(|text| line(&text)).collect()
}

fn total<'a>(items: impl Iterator<Item = &'a DiskItem>) -> String {
    size(items.map(|it| it.bytes).fold(0, u64::saturating_add))
}
