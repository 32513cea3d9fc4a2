//! What an undo step is taken before, in the words that its owner sees.

use brood_wire::task::Task;

const MAX_BYTES: usize = 200;

/// `None` for a task that changes no file, and so is no step.
pub fn of_task(task: &Task) -> Option<String> {
    match task {
        Task::Write { path, .. } | Task::WriteWithMetadata { path, .. } => Some(format!("write {path}")),
        Task::MakeFolder(path) => Some(format!("make the folder {path}")),
        Task::Move { from, to } => Some(format!("move {from} to {to}")),
        Task::Remove { path, .. } => Some(format!("remove {path}")),
        Task::Unpack(path) => Some(format!("unpack into {path}")),
        Task::Read(_)
        | Task::Stat { .. }
        | Task::List(_)
        | Task::Watch { .. }
        | Task::WatchWithNotices { .. }
        | Task::Pack(_)
        | Task::Connect(_)
        | Task::Survey { .. }
        | Task::SurveyWithMetadata { .. } => None,
        // No undoable sandbox gets these, which are for builds and for the writers of volumes.
        Task::Export { .. } | Task::Place(_) | Task::Rehearse | Task::Volume(_) => None,
    }
}

pub fn shorten(mut words: String) -> String {
    words.truncate(words.floor_char_boundary(MAX_BYTES));
    words
}
