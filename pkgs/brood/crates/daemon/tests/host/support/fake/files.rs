//! The file tasks of a fake guest's agent. Paths are absolute, and one that is no file counts as a folder.

use super::guest::Guest;
use brood_wire::command::End;
use brood_wire::frame::encode_into;
use brood_wire::task::{
    Detailed, FileChange, FileEvent, FileInfo, FileKind, Notice, REVISION, Surveyed, Task,
};

const MEMINFO: &str = "MemTotal: 1000 kB\nMemAvailable: 600 kB\nCached: 100 kB\n";

/// A test gives a guest the first release's agent by writing this file.
pub fn agent_revision(guest: &Guest) -> u32 {
    if guest.read("/released-agent").is_some() { 0 } else { REVISION }
}

/// Takes the task as far as its input allows, and returns its end if it has one.
pub fn advance(
    task: &Task,
    guest: &mut Guest,
    input: &mut Vec<u8>,
    is_closed: bool,
    output: &mut Vec<u8>,
) -> Option<End> {
    guest.has_panicked |= task.revision() > agent_revision(guest);
    match task {
        Task::Write { .. } | Task::WriteWithMetadata { .. } if !is_closed => return None,
        Task::Write { path, .. } => assert!(guest.write(path, str::from_utf8(input).unwrap())),
        Task::WriteWithMetadata { path, metadata } => {
            assert!(guest.write(path, str::from_utf8(input).unwrap()));
            guest.memory.insert(metadata_name(path), serde_json::to_string(metadata).unwrap());
        }
        Task::Read(path) if path == "/proc/meminfo" => output.extend(format!("\0{MEMINFO}").bytes()),
        Task::Read(path) => match guest.read(path) {
            Some(content) => output.extend(format!("\0{content}").bytes()),
            None => return Some(End::Exited(rustix::io::Errno::NOENT.raw_os_error().try_into().unwrap())),
        },
        Task::Survey { path, depth: 0 } => encode_into(output, &examine(guest, path).entry),
        Task::SurveyWithMetadata { path, depth: 0 } => encode_into(output, &examine(guest, path)),
        Task::Watch { .. } | Task::WatchWithNotices { .. } => {
            watch(task, guest, input, output);
            return None;
        }
        _ => return Some(End::Exited(brood_wire::task::OTHER_FAILURE)),
    }
    Some(End::Exited(0))
}

fn metadata_name(path: &str) -> String {
    format!("the metadata of {path}")
}

fn examine(guest: &Guest, path: &str) -> Detailed {
    let content = guest.read(path);
    let about = FileInfo {
        name: path.rsplit('/').next().unwrap().into(),
        kind: if content.is_some() { FileKind::File } else { FileKind::Directory },
        size: content.map_or(0, String::len) as u64,
        mode: 0o644,
        uid: 0,
        gid: 0,
        modified_ms: 0,
        target: None,
    };
    let entry =
        Surveyed { path: path.into(), about, leads_to: None, owner: "root".into(), group: "root".into() };
    let metadata = guest.read(&metadata_name(path)).map(|json| serde_json::from_str(json).unwrap());
    Detailed { entry, metadata: metadata.unwrap_or_default() }
}

/// It is as slow as a watch may be: only when it is asked to catch up does it tell of a write to each file.
fn watch(task: &Task, guest: &Guest, questions: &mut Vec<u8>, output: &mut Vec<u8>) {
    if output.is_empty() {
        output.push(0);
    }
    let Task::WatchWithNotices { path: folder, with_entries, .. } = task else { return };
    for _ in questions.drain(..) {
        for path in guest.stored_files().into_keys().filter(|path| path.starts_with(folder)) {
            let entry = with_entries.then(|| examine(guest, &path).into());
            encode_into(output, &Notice::Change(FileEvent { kind: FileChange::Written, path }, entry));
        }
        encode_into(output, &Notice::CaughtUp);
    }
}
