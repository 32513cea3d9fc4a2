//! What a sandbox's log says of its processes. Variables, arguments and output may hold secrets, so it has none of them.

use super::visit::Visit;
use brood_core::sandbox::log::{Level, Topic};
use brood_core::vm::execution::exit;
use brood_wire::command::End;

/// Names the program. The SDKs give each command to a shell as a script, whose first word says more than the shell's name.
pub fn program_of(argv: &[String]) -> String {
    // An assignment such as `TOKEN=…` is no such word.
    let is_plain =
        |word: &&str| word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte));
    let first_word = match argv {
        [shell, .., option, script] if shell.ends_with("sh") && option == "-c" => {
            script.split_whitespace().next()
        }
        _ => None,
    };
    match first_word.filter(is_plain) {
        Some(word) => word.into(),
        None => argv.first().cloned().unwrap_or_default(),
    }
}

pub fn note_start(visit: &Visit, program: &str, pid: Option<u32>) {
    match pid {
        Some(pid) => note(visit, Level::Info, &format!("the process {pid} started: {program}")),
        None => note(visit, Level::Error, &format!("a process could not be started: {program}")),
    }
}

pub fn note_end(visit: &Visit, pid: u32, end: &End) {
    let level = match end {
        End::Exited(_) | End::Signalled(_) => Level::Info,
        End::TimedOut | End::OutOfMemory | End::NotStarted(..) => Level::Warn,
    };
    let exit = exit(end.clone());
    note(visit, level, &format!("the process {pid} ended with status {}", exit.code));
}

fn note(visit: &Visit, level: Level, message: &str) {
    if let Ok(sandbox) = visit.core.sandbox(&visit.id) {
        sandbox.log().add(level, Topic::Process, message);
    }
}

#[test]
fn a_program_is_named_without_its_arguments_or_variables() {
    let of_script = |script: &str| program_of(&["/bin/bash", "-l", "-c", script].map(String::from));
    assert_eq!(of_script("  ./login --password secret"), "./login");
    assert_eq!(of_script("TOKEN=secret curl"), "/bin/bash");
    assert_eq!(of_script(""), "/bin/bash");
    assert_eq!(program_of(&["login", "-c", "secret"].map(String::from)), "login");
}
