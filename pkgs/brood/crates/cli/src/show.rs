//! All that the CLI prints.

use anyhow::Result;
use brood_proto::api::{Built, Check, CheckStatus, Event, Pool, Sandbox, Template, Usage};
use serde::Serialize;
use std::fmt;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;

/// Our standard output or error is a pipe that nobody reads any more.
#[derive(Debug)]
pub struct ReaderLeft;

impl fmt::Display for ReaderLeft {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the reader left")
    }
}

impl std::error::Error for ReaderLeft {}

/// Writes bytes as they are, unbuffered. It waits even if somebody made the descriptor non-blocking.
pub fn pass_on(out: impl AsFd, mut bytes: &[u8]) -> Result<()> {
    use rustix::event::{PollFd, PollFlags, poll};
    while !bytes.is_empty() {
        match rustix::io::write(&out, bytes).map_err(io::Error::from) {
            Ok(length) => bytes = &bytes[length..],
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::Interrupted => {
                    _ = poll(&mut [PollFd::new(&out, PollFlags::OUT)], None)
                }
                ErrorKind::BrokenPipe => return Err(ReaderLeft.into()),
                _ => return Err(anyhow::Error::new(error).context("cannot write the output")),
            },
        }
    }
    Ok(())
}

/// Parts of a message can come from a guest or an image, and must not steer the terminal.
fn inert(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn notice(message: &str) {
    let _ = writeln!(io::stderr(), "brood: {}", inert(message));
}

pub fn warning(sandbox: &Sandbox) {
    if let Some(warning) = &sandbox.warning {
        notice(&format!("booted cold, because {warning}"));
    }
}

pub fn either<T: Serialize>(json: bool, value: &T, for_people: impl FnOnce(&T) -> String) -> Result<()> {
    let text = if json { serde_json::to_string_pretty(value)? + "\n" } else { for_people(value) };
    pass_on(io::stdout(), text.as_bytes())
}

fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| inert(&cell))).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(200);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>()
    };
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

fn headed<T, const N: usize>(headings: [&str; N], items: &[T], row: impl Fn(&T) -> [String; N]) -> String {
    table([headings.map(String::from)].into_iter().chain(items.iter().map(row)))
}

pub fn ids(sandboxes: &[Sandbox]) -> String {
    table(sandboxes.iter().map(|sandbox| [sandbox.id.clone()]))
}

pub fn sandboxes(sandboxes: &[Sandbox]) -> String {
    headed(["ID", "TEMPLATE", "STATE", "SOURCE", "CREATED"], sandboxes, |it| {
        [
            it.id.clone(),
            it.template.clone(),
            it.end_cause.map_or(it.state.to_string(), |cause| format!("{} ({cause})", it.state)),
            it.source.to_string(),
            it.created_at.clone(),
        ]
    })
}

pub fn sandbox(it: &Sandbox) -> String {
    let time = |ms: f64| Some(format!("{ms:9.3} ms"));
    let rows = [
        ("id", Some(it.id.clone())),
        ("template", Some(it.template.clone())),
        ("state", Some(it.state.to_string())),
        ("ended", it.ended_at.clone()),
        ("end reason", it.end_reason.clone()),
        ("source", Some(it.source.to_string())),
        ("warning", it.warning.clone()),
        ("worker pid", it.worker_pid.map(|pid| pid.to_string())),
        ("size", Some(format!("{} vCPU, {} MiB, disk of {} MiB", it.vcpus, it.memory_mib, it.disk_mib))),
        ("limits", entries(&it.limits)),
        ("metadata", entries(&it.metadata)),
        ("created", Some(it.created_at.clone())),
        ("expires", it.expires_at.clone()),
        ("ready after", time(it.timings.total_ms)),
        ("  orchestration", time(it.timings.orchestration_ms)),
        ("  VMM set-up", time(it.timings.vmm_setup_ms)),
        ("  start", time(it.timings.start_ms)),
        ("  guest ready", time(it.timings.guest_ready_ms)),
    ];
    let console =
        it.console_tail.iter().flat_map(|tail| tail.lines()).map(|line| ("console", Some(line.into())));
    table(rows.into_iter().chain(console).filter_map(|(name, value)| Some([name.into(), value?])))
}

fn entries(object: &impl Serialize) -> Option<String> {
    serde_json::to_string(object).ok().filter(|json| json != "{}")
}

pub fn usage(it: &Usage) -> String {
    let size = |bytes: u64| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20));
    let rows = [
        ("cpu", format!("{:.3} s", it.cpu_ms as f64 / 1000.0)),
        ("memory", size(it.memory_bytes)),
        ("disk read", size(it.disk_read_bytes)),
        ("disk written", size(it.disk_written_bytes)),
        ("disk requests", it.disk_requests.to_string()),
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
    headed(["NAME", "ID", "VCPUS", "MEMORY", "DISK", "SNAPSHOT", "IMAGE"], templates, |it| {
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
        ]
    })
}

pub fn pools(pools: &[Pool]) -> String {
    headed(["TEMPLATE", "HOT", "PARKED", "WHY NOT FULL"], pools, |it| {
        let (hot, parked) =
            (format!("{}/{}", it.hot, it.target_hot), format!("{}/{}", it.parked, it.target_parked));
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
