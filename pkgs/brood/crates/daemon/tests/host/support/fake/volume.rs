//! A fake agent's work on a volume's files. It knows files of text, and no folders.

use super::guest::Guest;
use brood_wire::command::End;
use brood_wire::frame;
use brood_wire::task::{FileInfo, FileKind, OTHER_FAILURE, VolumeEntry};
use brood_wire::volume::{VolumeAction, VolumeTask};

const ENOENT: u8 = 2;
/// A read of this file begins, and never ends.
const ENDLESS: &str = "/endless";

/// `input` is `None` until all of it has arrived.
pub fn advance(
    task: &VolumeTask,
    guest: &mut Guest,
    input: Option<&[u8]>,
    output: &mut Vec<u8>,
) -> Option<End> {
    let path = format!("{}{}", task.mount_path, task.path);
    match (task.action, guest.read(&path)) {
        (VolumeAction::Write { .. }, _) => {
            guest.write(&path, str::from_utf8(input?).unwrap()).then_some(())?;
            guest.sync();
        }
        (VolumeAction::Read, _) if task.path == ENDLESS => {
            output.resize(1, 0);
            return None;
        }
        (_, None) => return Some(End::Exited(ENOENT)),
        (VolumeAction::Read, Some(content)) => output.extend([&[0], content.as_bytes()].concat()),
        (VolumeAction::Describe, Some(content)) => frame::encode_into(output, &describe(&task.path, content)),
        _ => return Some(End::Exited(OTHER_FAILURE)),
    }
    Some(End::Exited(0))
}

/// Its times are ones that no date can have.
fn describe(path: &str, content: &str) -> VolumeEntry {
    let about = FileInfo {
        name: path.trim_start_matches('/').into(),
        kind: FileKind::File,
        size: content.len() as u64,
        mode: 0o644,
        uid: 0,
        gid: 0,
        modified_ms: i64::MAX,
        target: None,
    };
    VolumeEntry { path: path.into(), about, accessed_ms: i64::MIN, changed_ms: 0 }
}
