//! The tasks that a fake guest's agent knows: those of a Dockerfile's build, and connections to a few servers.

use super::guest::Guest;
use super::{files, interpreter, volume};
use brood_api::INTERPRETER_PORT;
use brood_wire::command::{End, cost};
use brood_wire::parcel::{self, Attributes, Content, Item};
use brood_wire::task::Task;

const ECHO_PORT: u16 = 7;
/// Its server answers an HTTP request with that request's head.
const WEB_PORT: u16 = 8080;

/// Standard input that a task has yet to use.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct Stdin {
    pub bytes: Vec<u8>,
    pub is_closed: bool,
    /// The room in its window that the daemon has yet to get back.
    pub untold: u32,
}

impl Stdin {
    pub fn receive(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        self.untold += cost(bytes);
    }
}

/// Takes the task as far as its input allows, and returns its end if it has one.
pub fn advance(task: &Task, guest: &mut Guest, stdin: &mut Stdin, output: &mut Vec<u8>) -> Option<End> {
    // A task that streams says with its first byte that it has opened what it was given.
    if output.is_empty()
        && matches!(task, Task::Connect(ECHO_PORT | WEB_PORT | INTERPRETER_PORT) | Task::Export { .. })
    {
        output.push(0);
    }
    match task {
        Task::Connect(ECHO_PORT) => output.append(&mut stdin.bytes),
        Task::Connect(WEB_PORT) => answer_with_head(stdin, output),
        Task::Connect(INTERPRETER_PORT) => interpreter::answer(stdin, output),
        Task::Export { root, sources } => export(guest, root, sources, output),
        Task::Place(placement) if stdin.is_closed => place(guest, &placement.destination, &stdin.bytes),
        // The daemon removes only the agent's own files, and a fake guest has none.
        Task::Place(_) | Task::Remove { .. } | Task::Rehearse => {}
        Task::Volume(task) => {
            return volume::advance(task, guest, stdin.is_closed.then_some(&stdin.bytes), output);
        }
        _ => return files::advance(task, guest, &mut stdin.bytes, stdin.is_closed, output),
    }
    (stdin.is_closed || !task.takes_input()).then_some(End::Exited(0))
}

fn answer_with_head(stdin: &mut Stdin, output: &mut Vec<u8>) {
    if stdin.bytes.ends_with(b"\r\n\r\n") {
        output.extend(format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", stdin.bytes.len()).bytes());
        output.append(&mut stdin.bytes);
    }
}

/// A source is the name of a file, or `.` for all of them.
fn export(guest: &Guest, root: &str, sources: &[String], output: &mut Vec<u8>) {
    let prefix = format!("{}/", root.trim_end_matches('/'));
    for (path, file) in guest.stored_files() {
        let Some(name) = path.strip_prefix(&prefix) else { continue };
        let is_source = sources.iter().any(|source| source == name);
        if is_source || sources == ["."] {
            let content = Content::File { size: file.content.len() as u64 };
            let attributes = Attributes { mode: 0o644, mtime: file.mtime, ..Attributes::default() };
            let item = Item { path: name.into(), is_source, content, attributes };
            parcel::write(output, &item, &mut file.content.as_bytes()).unwrap();
        }
    }
    parcel::finish(output).unwrap();
}

fn place(guest: &mut Guest, folder: &str, parcel: &[u8]) {
    let write = |item: Item, content: &mut dyn std::io::Read| {
        let path = format!("{}/{}", folder.trim_end_matches('/'), String::from_utf8_lossy(&item.path));
        assert!(guest.write(&path, &std::io::read_to_string(content)?));
        std::io::Result::Ok(())
    };
    parcel::read(parcel, write).unwrap();
}
