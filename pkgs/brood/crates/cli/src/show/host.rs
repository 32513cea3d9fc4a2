//! A host, for people.

use super::table::fields;
use brood_api::Host;

pub fn host(it: &Host) -> String {
    let room = &it.capacity;
    let rows = [
        ("name", it.name.clone()),
        ("id", Some(it.id.clone())),
        ("version", Some(it.version.clone())),
        ("state", Some(it.state.to_string())),
        ("weight", Some(it.weight.to_string())),
        ("takes no creates", it.why_not_ready.clone()),
        ("sandboxes", Some(format!("{} of {}", room.sandboxes, room.max_sandboxes))),
        ("memory promised", Some(format!("{} of {} MiB", room.memory_promised_mib, room.memory_budget_mib))),
        ("disk free", Some(format!("{} MiB", room.disk_free_mib))),
        ("configuration", it.applying.then(|| "its templates are being built".into())),
    ];
    fields(rows.into_iter().chain(it.config_errors.iter().map(|it| ("configuration", Some(it.clone())))))
}
