//! The API's objects, for people.

use super::table::{fields, headed, heading_if, table};
use brood_api::{
    ApiKey, Built, Check, CheckStatus, Checkpoint, CommandInfo, Event, FileEvent, FileInfo, FileKind, Mount,
    Network, OnTimeout, Pool, PrivateNetwork, PublishedPort, Quotas, Sandbox, Template, Usage, Volume,
};
use serde::Serialize;
use std::time::{Duration, UNIX_EPOCH};

pub(super) fn size(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

fn joined<T>(items: &[T], each: impl Fn(&T) -> String) -> String {
    Vec::from_iter(items.iter().map(each)).join(", ")
}

/// The API's word for a variant.
fn word(variant: impl Serialize) -> String {
    serde_json::to_string(&variant).unwrap_or_default().replace('"', "")
}

pub fn ids(sandboxes: &[Sandbox]) -> String {
    table(sandboxes.iter().map(|sandbox| [sandbox.id.clone()]))
}

pub fn sandboxes(sandboxes: &[Sandbox]) -> String {
    let owner = |it: &Sandbox| it.owner.clone().unwrap_or_default();
    headed(
        ["ID", "TEMPLATE", "STATE", "SOURCE", "CREATED", heading_if("OWNER", sandboxes, owner)],
        sandboxes,
        |it| {
            [
                it.id.clone(),
                it.template.clone(),
                it.end_cause.map_or(it.state.to_string(), |cause| format!("{} ({cause})", it.state)),
                it.source.to_string(),
                it.created_at.clone(),
                owner(it),
            ]
        },
    )
}

pub fn sandbox(it: &Sandbox) -> String {
    let time = |ms: f64| Some(format!("{ms:9.3} ms"));
    let rows = [
        ("id", Some(it.id.clone())),
        ("template", Some(it.template.clone())),
        ("state", Some(it.state.to_string())),
        ("paused", it.paused_at.clone()),
        ("saved", it.disk_only.then(|| "its disk alone, so a resume boots it".into())),
        ("kept until", it.kept_until.clone()),
        ("ended", it.ended_at.clone()),
        ("end reason", it.end_reason.clone()),
        ("source", Some(it.source.to_string())),
        ("fork of", it.parent.clone()),
        ("owner", it.owner.clone()),
        ("warning", it.warning.clone()),
        ("worker pid", it.worker_pid.map(|pid| pid.to_string())),
        ("size", Some(format!("{} vCPU, {} MiB, disk of {} MiB", it.vcpus, it.memory_mib, it.disk_mib))),
        ("limits", entries(&it.limits)),
        ("address", it.address.clone()),
        ("network", Some(policy(&it.network))),
        ("private network", it.private_network.as_ref().map(membership)),
        ("ports", (!it.ports.is_empty()).then(|| joined(&it.ports, published))),
        ("volumes", (!it.volumes.is_empty()).then(|| joined(&it.volumes, mount))),
        ("metadata", entries(&it.metadata)),
        ("created", Some(it.created_at.clone())),
        ("expires", it.expires_at.clone()),
        ("on timeout", (it.on_timeout == OnTimeout::Pause).then(|| timeout_action(it).into())),
        ("wakes", it.wake.then(|| "on a command, a file request or a connection".into())),
        ("undoable", it.undoable.then(|| "yes".into())),
        ("checkpoints", (it.checkpoints > 0).then(|| it.checkpoints.to_string())),
        ("ready after", time(it.timings.total_ms)),
        ("  orchestration", time(it.timings.orchestration_ms)),
        ("  VMM set-up", time(it.timings.vmm_setup_ms)),
        ("  start", time(it.timings.start_ms)),
        ("  guest ready", time(it.timings.guest_ready_ms)),
    ];
    let console =
        it.console_tail.iter().flat_map(|tail| tail.lines()).map(|line| ("console", Some(line.into())));
    fields(rows.into_iter().chain(console))
}

fn timeout_action(sandbox: &Sandbox) -> &'static str {
    if sandbox.pause_disk_only { "pause, with its disk alone" } else { "pause" }
}

fn entries(object: &impl Serialize) -> Option<String> {
    serde_json::to_string(object).ok().filter(|json| json != "{}")
}

pub fn usage(it: &Usage) -> String {
    let rows = [
        ("cpu", format!("{:.3} s", it.cpu_ms as f64 / 1000.0)),
        ("memory", size(it.memory_bytes)),
        ("disk read", size(it.disk_read_bytes)),
        ("disk written", size(it.disk_written_bytes)),
        ("disk requests", it.disk_requests.to_string()),
        ("network received", size(it.network_received_bytes)),
        ("network sent", size(it.network_sent_bytes)),
    ];
    table(rows.map(|(name, value)| [name.into(), value]))
}

pub fn event(it: &Event) -> String {
    table([[it.time.clone(), format!("{:18}", it.kind), it.message.clone()]])
}

pub fn built(Built { template, changed }: &Built) -> String {
    format!("{} {:.12} {}\n", template.name, template.id, if *changed { "built" } else { "unchanged" })
}

pub fn templates(templates: &[Template]) -> String {
    headed(
        ["NAME", "ID", "VCPUS", "MEMORY", "DISK", "SNAPSHOT", "IMAGE", heading_if("NOTES", templates, notes)],
        templates,
        |it| {
            let snapshot = if it.snapshot { "ready" } else { "missing" };
            let [memory, disk] = [it.memory_mib, it.disk_mib].map(|mib| format!("{mib} MiB"));
            [
                it.name.clone(),
                format!("{:.12}", it.id),
                it.vcpus.to_string(),
                memory,
                disk,
                snapshot.into(),
                it.image.clone(),
                notes(it),
            ]
        },
    )
}

fn notes(it: &Template) -> String {
    let network = (!it.network.is_default()).then(|| format!("network: {}", policy(&it.network)));
    let sizes = it.sizes.iter().map(|size| format!("also {} vCPU with {} MiB", size.vcpus, size.memory_mib));
    let kernel = it.kernel.as_ref().map(|name| format!("kernel: {name}"));
    let start = it.startup.as_ref().filter(|it| !it.command.is_empty()).map(|_| "has a start command".into());
    Vec::from_iter([kernel, start, network].into_iter().flatten().chain(sizes)).join("; ")
}

pub fn pools(pools: &[Pool]) -> String {
    headed(["TEMPLATE", "HOT", "PARKED", "WHY NOT FULL"], pools, |it| {
        let hot = format!("{}/{}", it.hot, it.target_hot);
        let parked = format!("{}/{}", it.parked, it.target_parked);
        [
            it.template.clone(),
            hot,
            parked,
            it.why_not_full.clone().or(it.last_error.clone()).unwrap_or_default(),
        ]
    })
}

pub fn checks(checks: &[Check]) -> String {
    table(checks.iter().flat_map(|it| {
        let status = match it.status {
            CheckStatus::Passed => "ok",
            CheckStatus::Warning => "warning",
            CheckStatus::Failed => "FAILED",
        };
        let fix = it.fix.as_ref().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
        [[status.into(), it.name.clone(), it.found.clone()]].into_iter().chain(fix)
    }))
}

fn mount(it: &Mount) -> String {
    format!("{}:{}{}", it.volume, it.path, if it.read_only { ":ro" } else { "" })
}

fn membership(PrivateNetwork { name, aliases }: &PrivateNetwork) -> String {
    if aliases.is_empty() { name.clone() } else { format!("{name}, as {}", aliases.join(", ")) }
}

fn published(PublishedPort { port, host_port, host_address }: &PublishedPort) -> String {
    match host_address.as_deref().unwrap_or("0.0.0.0") {
        six if six.contains(':') => format!("[{six}]:{host_port} -> {port}"),
        four => format!("{four}:{host_port} -> {port}"),
    }
}

fn rules(it: &Network) -> Vec<(&'static str, Option<String>)> {
    if !it.enabled {
        return vec![("allow", Some("nothing".into()))];
    }
    let list = |entries: &[String]| (!entries.is_empty()).then(|| entries.join(","));
    vec![
        ("allow", list(&it.allow).or(Some("the internet".into()))),
        ("deny", list(&it.deny)),
        ("bandwidth", it.mbit_per_second.map(|mbit| format!("{mbit} Mbit/s"))),
        ("connections", it.connections.map(|count| count.to_string())),
    ]
}

/// On one line.
fn policy(it: &Network) -> String {
    Vec::from_iter(rules(it).into_iter().filter_map(|(name, value)| Some(format!("{name} {}", value?))))
        .join(", ")
}

pub fn network(it: &Network) -> String {
    fields(rules(it))
}

pub fn commands(commands: &[CommandInfo]) -> String {
    headed(["N", "STATE", "MODE", "OUTPUT", "COMMAND"], commands, |it| {
        let place = if it.background { "background" } else { "foreground" };
        [
            it.command.to_string(),
            it.exit
                .as_ref()
                .map_or("running".into(), |exit| format!("{} ({})", word(exit.reason), exit.code)),
            [place, if it.stdin { ",stdin" } else { "" }, if it.tty { ",tty" } else { "" }].concat(),
            format!("{} B", it.output_bytes),
            it.argv.join(" "),
        ]
    })
}

pub fn checkpoints(checkpoints: &[Checkpoint]) -> String {
    let before = |it: &Checkpoint| it.before.clone().unwrap_or_default();
    let headings = ["ID", "NAME", "CREATED", "SIZE", heading_if("UNDO STEP BEFORE", checkpoints, before)];
    headed(headings, checkpoints, |it| {
        [
            it.id.clone(),
            it.name.clone().unwrap_or_default(),
            it.created_at.clone(),
            size(it.bytes),
            before(it),
        ]
    })
}

pub fn files(files: &[FileInfo]) -> String {
    headed(["MODE", "OWNER", "SIZE", "MODIFIED", "NAME"], files, |it| {
        let name = match (&it.target, it.kind) {
            (Some(target), _) => format!("{} -> {target}", it.name),
            (None, FileKind::Directory) => format!("{}/", it.name),
            (None, _) => it.name.clone(),
        };
        [
            format!("{:04o}", it.mode),
            format!("{}:{}", it.uid, it.gid),
            it.size.to_string(),
            modified(it),
            name,
        ]
    })
}

pub fn file(it: &FileInfo) -> String {
    fields([
        ("name", Some(it.name.clone())),
        ("kind", Some(word(it.kind))),
        ("target", it.target.clone()),
        ("size", Some(it.size.to_string())),
        ("mode", Some(format!("{:04o}", it.mode))),
        ("owner", Some(format!("{}:{}", it.uid, it.gid))),
        ("modified", Some(modified(it))),
    ])
}

/// The guest chooses the time, and humantime can write only the years 1970 to 9999.
fn modified(it: &FileInfo) -> String {
    match u64::try_from(it.modified_ms) {
        Ok(ms @ ..253_402_300_800_000) => {
            humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(ms)).to_string()
        }
        _ => format!("@{}", it.modified_ms / 1000),
    }
}

pub fn file_event(it: &FileEvent) -> String {
    table([[format!("{:10}", word(it.kind)), it.path.clone()]])
}

pub fn volumes(volumes: &[Volume]) -> String {
    headed(["NAME", "SIZE", "USED", "CREATED", "SANDBOXES"], volumes, |it| {
        let full = format!("{} MiB", it.size_mib);
        [it.name.clone(), full, size(it.used_bytes), it.created_at.clone(), it.sandboxes.join(",")]
    })
}

pub fn keys(keys: &[ApiKey]) -> String {
    headed(["NAME", "ADMIN", "SANDBOXES", "VCPUS", "MEMORY", "STORAGE", "TEMPLATES", "CREATED"], keys, |it| {
        let Quotas { sandboxes, vcpus, memory_mib, storage_mib, templates } = it.quotas;
        let quota = |amount: u32, unit: &str| if it.admin { "-".into() } else { format!("{amount}{unit}") };
        [
            it.name.clone(),
            if it.admin { "yes" } else { "no" }.into(),
            quota(sandboxes, ""),
            quota(vcpus, ""),
            quota(memory_mib, " MiB"),
            quota(storage_mib, " MiB"),
            quota(templates, ""),
            if it.declared { "declared".into() } else { it.created_at.clone() },
        ]
    })
}
