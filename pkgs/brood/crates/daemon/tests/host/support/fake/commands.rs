//! A fake guest's commands. Its only program is `sh -c SCRIPT`, and a script is these steps with `;` between them:
//!
//! | step | does |
//! |---|---|
//! | `echo WORD…` | prints the words, of which `$NAME` is a variable |
//! | `hostname` | prints the sandbox's id |
//! | `write PATH WORD` | makes the word the content of that file; the word may be `$HOSTNAME` |
//! | `cat PATH…` | prints each file on a line, and exits with 1 if one is missing |
//! | `await PATH` | waits until the file exists |
//! | `require PATH WORD` | crashes the guest's kernel unless the word is the file's content |
//! | `sync` | writes out the volumes |
//! | `log WORD` | writes to the console |
//! | `panic` | crashes the guest's kernel |
//! | `exit N`, `true`, `:` | as in a shell |

use super::guest::Guest;
use super::tasks::{self, Stdin};
use brood_wire::command::{CommandId, End, Event, Obstacle, Spec, Stream};
use brood_wire::worker::{Attached, Buffered, FromWorker, Refusal, Reply, Summary};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};

#[derive(Default, Serialize, Deserialize)]
pub struct Commands(BTreeMap<CommandId, Command>);

#[derive(Serialize, Deserialize)]
struct Command {
    spec: Spec,
    steps: VecDeque<String>,
    stdin: Stdin,
    output: Vec<u8>,
    end: Option<End>,
    reader: Reader,
}

#[derive(PartialEq, Serialize, Deserialize)]
enum Reader {
    /// The daemon has been sent so many bytes of the output.
    Daemon(usize),
    /// The daemon has been sent the command's end.
    Finished,
    /// The daemon that started the command has gone.
    Detached,
    Background,
}

impl Commands {
    pub fn start(&mut self, id: CommandId, spec: Spec) {
        let mut steps = VecDeque::new();
        let mut end = None;
        match &spec.argv[..] {
            _ if spec.task.is_some() => {}
            [shell, _, script] if shell.ends_with("sh") => steps.extend(script.split(';').map(String::from)),
            argv => {
                end = Some(End::NotStarted(Obstacle::NotFound, format!("{}: command not found", argv[0])))
            }
        }
        self.0.insert(
            id,
            Command {
                spec,
                steps,
                stdin: Stdin::default(),
                output: Vec::new(),
                end,
                reader: Reader::Daemon(0),
            },
        );
    }

    /// Runs each command as far as it can go, and returns what the daemon has yet to hear.
    pub fn run(&mut self, guest: &mut Guest) -> Vec<FromWorker> {
        while self.0.values_mut().any(|command| command.take_step(guest)) {}
        let mut messages = Vec::new();
        for (id, command) in &mut self.0 {
            messages.extend(command.news().into_iter().map(|event| FromWorker::Command(*id, event)));
        }
        messages
    }

    /// Only tasks read their input. The daemon may still send some to a command that it has abandoned.
    pub fn stdin(&mut self, id: CommandId) -> Option<&mut Stdin> {
        Some(&mut self.0.get_mut(&id)?.stdin)
    }

    pub fn abandon(&mut self, id: CommandId) {
        self.0.remove(&id);
    }

    pub fn abandon_detached(&mut self) {
        self.0.retain(|_, command| command.reader != Reader::Detached);
    }

    pub fn detach_all(&mut self) {
        for command in self.0.values_mut().filter(|command| command.reader != Reader::Background) {
            command.reader = Reader::Detached;
        }
    }

    pub fn move_to_background(&mut self, id: CommandId) {
        self.0.get_mut(&id).unwrap().reader = Reader::Background;
    }

    pub fn move_all_to_background(&mut self) {
        self.0.values_mut().for_each(|command| command.reader = Reader::Background);
    }

    pub fn attach(&mut self, id: CommandId, offset: u64) -> Result<Reply, Refusal> {
        let command = self.0.get_mut(&id).filter(|command| command.reader == Reader::Detached);
        let command = command.ok_or_else(|| Refusal::Other("it is not waiting for a client".into()))?;
        command.reader = Reader::Daemon(offset.try_into().unwrap());
        Ok(Reply::Attached(Attached { stdin_offset: 0, stdin_in_flight: 0 }))
    }

    pub fn read(&self, id: CommandId, offset: u64) -> Result<Reply, Refusal> {
        let command =
            self.0.get(&id).ok_or_else(|| Refusal::NoCommand(format!("there is no command {id}")))?;
        let start = command.output.len().min(offset.try_into().unwrap());
        let rest = Some(command.output[start..].to_vec()).filter(|rest| !rest.is_empty());
        let chunks = rest.into_iter().map(|rest| (Stream::Stdout, rest.into())).collect();
        Ok(Reply::Output(Buffered { offset: start as u64, chunks, end: command.end.clone() }))
    }

    pub fn summaries(&self) -> Vec<Summary> {
        let summarise = |(id, command): (&CommandId, &Command)| Summary {
            command: *id,
            argv: command.spec.argv.clone(),
            background: command.reader == Reader::Background,
            tty: false,
            stdin: false,
            stdin_offset: 0,
            output: 0..command.output.len() as u64,
            end: command.end.clone(),
            pid: None,
            note: None,
        };
        self.0.iter().map(summarise).filter(|summary| summary.background || summary.end.is_none()).collect()
    }
}

impl Command {
    /// Returns false if the command has ended or has to wait.
    fn take_step(&mut self, guest: &mut Guest) -> bool {
        if self.end.is_some() {
            return false;
        }
        if let Some(task) = &self.spec.task {
            self.end = tasks::advance(task, guest, &mut self.stdin, &mut self.output);
            return false;
        }
        let step = self.steps.front().map_or("exit 0", String::as_str);
        let words: Vec<String> = step.split_whitespace().map(|word| self.expand(word, guest)).collect();
        match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["echo", ref words @ ..] => self.print(&words.join(" ")),
            ["hostname"] => self.print(&guest.hostname),
            ["write", path, content] => {
                if !guest.write(path, content) {
                    return false;
                }
            }
            ["cat", ref paths @ ..] => {
                for path in paths {
                    match guest.read(path) {
                        Some(content) => self.print(content),
                        None => self.end = Some(End::Exited(1)),
                    }
                }
            }
            ["await", path] if guest.read(path).is_none() => return false,
            ["await", _] | ["true" | ":"] => {}
            ["require", path, word] => {
                guest.has_panicked |= guest.read(path).is_none_or(|content| content != word)
            }
            ["sync"] => guest.sync(),
            ["log", word] => guest.console.push_str(word),
            ["panic"] => guest.has_panicked = true,
            ["exit", status] => self.end = Some(End::Exited(status.parse().unwrap())),
            _ => self.end = Some(End::NotStarted(Obstacle::NotFound, format!("no such step: {words:?}"))),
        }
        self.steps.pop_front();
        true
    }

    fn expand(&self, word: &str, guest: &Guest) -> String {
        match word.strip_prefix('$') {
            None => word.into(),
            Some("HOSTNAME") => guest.hostname.clone(),
            Some(variable) => {
                let entry = self.spec.env.iter().rfind(|(name, _)| name == variable);
                entry.map(|(_, value)| value.clone()).unwrap_or_default()
            }
        }
    }

    fn print(&mut self, line: &str) {
        self.output.extend(format!("{line}\n").bytes());
    }

    fn news(&mut self) -> Vec<Event> {
        let Reader::Daemon(sent) = self.reader else { return Vec::new() };
        let mut events = Vec::new();
        if self.stdin.untold > 0 {
            events.push(Event::StdinTaken(std::mem::take(&mut self.stdin.untold)));
        }
        if sent < self.output.len() {
            events.push(Event::Output(Stream::Stdout, self.output[sent..].to_vec()));
        }
        events.extend(self.end.clone().map(Event::Ended));
        self.reader = if self.end.is_some() { Reader::Finished } else { Reader::Daemon(self.output.len()) };
        events
    }
}
