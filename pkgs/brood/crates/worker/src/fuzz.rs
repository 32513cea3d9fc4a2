//! The checks that property tests and fuzz targets share.

use crate::commands::{Commands, Replay};
use crate::ending::{Finished, explain};
use brood_tape::Tape;
use brood_wire::agent::{FromAgent, LAST_WORDS};
use brood_wire::command::{CHUNK, End, Event, Input, Obstacle, Stream, WINDOW, cost};
use brood_wire::end::{END_RECORD_HEADER, EndCause, parse_end_record};
use brood_wire::frame::{self, Decoder};

/// What the two ends of one command have done, kept apart from the worker's own sums.
#[derive(Default)]
struct Ledger {
    output: Vec<u8>,
    /// The cost of output that the agent has sent and has not been told was taken.
    owed: u32,
    /// The cost of each chunk that the daemon has heard and not yet taken.
    heard: Vec<u32>,
    stdin: u32,
    /// The first process id that the agent reported.
    pid: Option<u32>,
    ended: bool,
}

impl Ledger {
    /// Says whether an honest agent could have sent it.
    fn note(&mut self, event: &Event) -> bool {
        match event {
            Event::Output(_, chunk) => {
                self.output.extend_from_slice(chunk);
                self.owed += cost(chunk);
                self.heard.push(cost(chunk));
                self.owed <= WINDOW
            }
            Event::Started(pid) => {
                self.pid.get_or_insert(*pid);
                true
            }
            Event::StdinTaken(taken) => {
                let honest = (1..=self.stdin).contains(taken);
                self.stdin = self.stdin.saturating_sub(*taken);
                honest
            }
            Event::Ended(end) => {
                self.ended = true;
                !matches!(end, End::NotStarted(_, why) if why.len() > 4096)
            }
        }
    }

    fn take_output(&mut self, commands: &mut Commands, id: u64) {
        let taken = Input::OutputTaken(self.heard.drain(..).sum());
        match commands.note_input(id, taken) {
            Some(Input::OutputTaken(taken)) => {
                self.owed -= taken;
                assert_eq!(self.owed, 0, "the agent did not get its whole window back");
            }
            other => assert!(other.is_none() && self.ended),
        }
    }

    /// A new daemon takes over from `offset`, and must get exactly the rest.
    fn reattach(&mut self, commands: &mut Commands, id: u64, offset: usize) {
        commands.detach_all(Some(1 - id));
        let Replay { missed, unreported, .. } = commands.attach(id, offset as u64).unwrap();
        assert_eq!(matches!(missed.last(), Some(Event::Ended(_))), self.ended);
        let chunks =
            missed.iter().filter_map(|it| if let Event::Output(_, it) = it { Some(&it[..]) } else { None });
        let chunks: Vec<_> = chunks.collect();
        assert!(chunks.concat() == self.output[offset..], "the replay differs from the output");
        self.owed -= unreported;
        self.heard = chunks.into_iter().map(cost).collect();
    }
}

fn event(tape: &mut Tape) -> Event {
    match tape.below(13) {
        0..8 => {
            let length = tape.pick(&[1, 0, 2, 100, CHUNK, CHUNK, WINDOW as usize - 64, WINDOW as usize - 63]);
            Event::Output(tape.pick(&[Stream::Stdout, Stream::Stderr]), vec![tape.byte(); length])
        }
        8 => Event::StdinTaken(cost(b"x")),
        9 => Event::StdinTaken(tape.number()),
        10 => Event::Started(tape.number()),
        11 => Event::Ended(End::Exited(tape.byte())),
        _ => Event::Ended(End::NotStarted(Obstacle::Setup, "x".repeat(tape.pick(&[1, 4096, 4097])))),
    }
}

/// Frames from the agent, among the daemon's doings: the worker stops every breach, and nothing else.
pub fn agent(tape: &mut Tape) -> bool {
    let mut decoder = Decoder::default();
    let mut commands = Commands::default();
    let mut ledgers = [0, 1].map(|id| {
        commands.note_input(id, Input::Start(Box::default()));
        Ledger::default()
    });
    for _ in 0..tape.below(48) {
        let at = tape.below(2);
        let id = at as u64;
        let ledger = &mut ledgers[at];
        match tape.below(8) {
            0..4 => {
                let bytes = frame::encode(&FromAgent::Command(tape.pick(&[id, id, id, 2]), event(tape)));
                let (head, tail) = bytes.split_at(tape.below(bytes.len().min(16) + 1));
                decoder.push(&if tape.one_in(12) { tape.damage(head, &[]) } else { head.into() });
                if !hear(&mut decoder, &mut commands, &mut ledgers) {
                    return false;
                }
                decoder.push(tail);
                if !hear(&mut decoder, &mut commands, &mut ledgers) {
                    return false;
                }
            }
            4 | 5 => ledger.take_output(&mut commands, id),
            6 => {
                assert_eq!(commands.note_input(id, Input::Stdin(b"x".into())).is_none(), ledger.ended);
                ledger.stdin += cost(b"x");
            }
            _ => {
                let back = tape.number().min(WINDOW) as usize;
                ledger.reattach(&mut commands, id, ledger.output.len().saturating_sub(back));
            }
        }
    }
    true
}

/// Says whether the sandbox lives on.
fn hear(decoder: &mut Decoder, commands: &mut Commands, ledgers: &mut [Ledger]) -> bool {
    while let Ok(message) = decoder.pop() {
        let (id, event) = match message {
            None => return true,
            Some(FromAgent::Command(id, event)) => (id, event),
            Some(_) => continue,
        };
        let ledger = usize::try_from(id).ok().and_then(|at| ledgers.get_mut(at)).filter(|it| !it.ended);
        // The worker keeps a process id for its summaries, and passes every other event on.
        let is_passed_on = !matches!(event, Event::Started(_));
        let expected = ledger.map_or(Some(false), |ledger| ledger.note(&event).then_some(is_passed_on));
        assert_eq!(commands.note_event(id, &event).ok(), expected);
        if expected.is_none() {
            break;
        }
        let pids = commands.summaries().into_iter().map(|summary| summary.pid);
        assert!(pids.eq(ledgers.iter().map(|ledger| ledger.pid)), "a command's process id is wrong");
    }
    false
}

const PANIC: &str = "Kernel panic - not syncing: ";

/// Whatever a guest prints, the reason is one short line, which the end record brings back intact.
/// Says whether the console explained the end.
pub fn console(tape: &mut Tape) -> bool {
    let long = "é".repeat(400);
    let words =
        [PANIC, LAST_WORDS, "Out of memory", "\r\n", "\n", "\x1b[2J", "\0", " ", END_RECORD_HEADER, &long];
    let console = tape.words(&words, 12);
    // An agent chooses the words for a command that did not start.
    let told = tape.one_in(8).then(|| String::from_utf8_lossy(&tape.words(&words[..9], 6)).into_owned());
    let error = match told.clone() {
        Some(why) => Finished(EndCause::Exited, why).into(),
        None => anyhow::anyhow!("the guest reset itself"),
    };
    let (cause, reason) = explain(&error, &console);
    assert!(!reason.contains(char::is_control) && reason.chars().count() <= 400, "{reason:?}");
    let explained = matches!(cause, EndCause::Panicked | EndCause::OutOfMemory);
    assert!(!explained || told.is_none() && String::from_utf8_lossy(&console).contains(PANIC));
    let record = [format!("{END_RECORD_HEADER}{cause} {reason}\n").as_bytes(), &console].concat();
    assert_eq!(parse_end_record(&record), Some((cause, reason, &console[..])));
    explained
}

/// A record that was cut or overwritten is refused, or splits at the end of its second line.
pub fn end_record(tape: &mut Tape) -> bool {
    let sample = format!("{END_RECORD_HEADER}timed_out its timeout passed\none\ntwo");
    let record = tape.damage(sample, &["seccomp", "exited", "unheard_of", "2", " ", "\n", "\""]);
    let Some((cause, reason, console)) = parse_end_record(&record) else { return false };
    let lines = record.strip_prefix(END_RECORD_HEADER.as_bytes()).and_then(|it| it.strip_suffix(console));
    let line = String::from_utf8_lossy(lines.unwrap());
    assert!(line.ends_with(&format!(" {reason}\n")) && line.matches('\n').count() == 1);
    assert!(line.starts_with(&format!("{cause} ")) || cause == EndCause::Failed);
    true
}

#[cfg(test)]
mod tests {
    use brood_tape::property;

    #[test]
    fn the_worker_stops_every_breach_and_nothing_else() {
        property(1000, super::agent);
    }

    #[test]
    fn no_console_forges_or_breaks_an_end_record() {
        property(1000, super::console);
    }

    #[test]
    fn a_damaged_end_record_is_refused_or_splits_at_its_line() {
        property(1000, super::end_record);
    }
}
