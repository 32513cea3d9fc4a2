//! The instructions that only describe an image.

use crate::command::Command;
use crate::limits;
use crate::outcome::Outcome;
use crate::scope::Scope;
use crate::text::show;
use crate::words::{self, Flags};
use brood_api::{Healthcheck, ImageNotes};
use std::collections::BTreeSet;

const SIGNALS: &str = "ABRT ALRM BUS CHLD CLD CONT FPE HUP ILL INT IO IOT KILL PIPE POLL PROF PWR QUIT RTMAX RTMIN \
                       SEGV STKFLT STOP SYS TERM TRAP TSTP TTIN TTOU URG USR1 USR2 VTALRM WINCH XCPU XFSZ";

/// Its words are not yet expanded.
pub enum Note {
    Labels(Vec<(String, String)>),
    Maintainer(String),
    Expose(String),
    Volumes(Vec<String>),
    StopSignal(String),
    Healthcheck(Option<(Healthcheck, Command)>),
}

impl Note {
    pub fn parse(keyword: &str, text: &str, flags: &mut Flags, escape: char) -> Outcome<Self> {
        Ok(match keyword {
            "LABEL" => Self::Labels(words::pairs(text, escape)?),
            "MAINTAINER" => Self::Maintainer(text.into()),
            "EXPOSE" => Self::Expose(text.into()),
            "VOLUME" => Self::Volumes(
                words::json(text)?.unwrap_or_else(|| words::split(text, escape).map(String::from).collect()),
            ),
            "STOPSIGNAL" => Self::StopSignal(text.into()),
            _ => Self::Healthcheck(healthcheck(text, flags)?),
        })
    }
}

fn healthcheck(text: &str, flags: &mut Flags) -> Outcome<Option<(Healthcheck, Command)>> {
    // To Docker, 0 asks for the default.
    let mut duration = |name| -> Outcome<_> {
        let Some(text) = flags.one(name)? else { return Ok(None) };
        let ms = humantime::parse_duration(&text).ok().filter(|time| time.is_zero() || time.as_millis() > 0);
        let ms = ms.and_then(|time| u64::try_from(time.as_millis()).ok());
        let ms = ms.ok_or_else(|| format!("--{name} takes a time of at least 1ms, such as 30s or 1m30s"))?;
        Ok((ms > 0).then_some(ms))
    };
    let check = Healthcheck {
        command: Vec::new(),
        interval_ms: duration("interval")?,
        timeout_ms: duration("timeout")?,
        start_period_ms: duration("start-period")?,
        start_interval_ms: duration("start-interval")?,
        retries: (flags.one("retries")?.map(|text| text.parse()).transpose())
            .map_err(|_| "--retries takes a whole number")?
            .filter(|&retries| retries > 0),
    };
    let (kind, rest) = words::first(text);
    match (kind.to_ascii_uppercase().as_str(), Command::parse(rest)?) {
        ("NONE", _) if rest.is_empty() => Ok(None),
        ("CMD", Command::Exec(argv)) if argv.is_empty() => Err("HEALTHCHECK CMD needs a command".into()),
        ("CMD", command) if !rest.is_empty() => Ok(Some((check, command))),
        _ => Err("write HEALTHCHECK CMD and a command, or HEALTHCHECK NONE".into()),
    }
}

/// A stage's notes as they grow.
pub struct Notes {
    rest: ImageNotes,
    ports: BTreeSet<String>,
    volumes: BTreeSet<String>,
    /// Of the labels, ports and volumes.
    bytes: usize,
    health_bytes: usize,
}

impl Notes {
    pub fn inherit(mut rest: ImageNotes, scope: &mut Scope) -> Outcome<Self> {
        let labels = rest.labels.iter().flat_map(|(name, value)| [name, value]);
        let listed = labels.chain(&rest.exposed_ports).chain(&rest.volumes);
        let health = rest.healthcheck.iter().flat_map(|check| &check.command);
        scope.budget.keep(listed.clone().chain(health.clone()))?;
        let bytes = listed.map(String::len).sum();
        let health_bytes = health.map(|word| word.len() + 1).sum();
        let ports = rest.exposed_ports.drain(..).collect();
        let volumes = rest.volumes.drain(..).collect();
        let notes = Self { rest, ports, volumes, bytes, health_bytes };
        notes.check().map(|()| notes)
    }

    pub fn finish(self) -> ImageNotes {
        let exposed_ports = Vec::from_iter(self.ports);
        let volumes = Vec::from_iter(self.volumes);
        ImageNotes { exposed_ports, volumes, ..self.rest }
    }

    pub fn add(&mut self, note: &Note, shell: &[String], scope: &mut Scope) -> Outcome {
        match note {
            Note::Labels(pairs) => {
                scope.pairs(pairs)?.into_iter().for_each(|(name, value)| self.label(name, value));
            }
            Note::Maintainer(who) => self.label("org.opencontainers.image.authors".into(), who.clone()),
            Note::Expose(text) => {
                for word in scope.word(text)?.split_whitespace() {
                    for port in ports(word)? {
                        scope.budget.keep([&port])?;
                        self.bytes += added(&mut self.ports, port);
                        self.check()?;
                    }
                }
            }
            Note::Volumes(paths) => {
                for path in paths {
                    let path = scope.word(path)?;
                    if path.is_empty() {
                        return Err("a volume's path is empty".into());
                    }
                    self.bytes += added(&mut self.volumes, path);
                }
            }
            Note::StopSignal(text) => self.rest.stop_signal = Some(signal(scope.word(text)?)?),
            Note::Healthcheck(None) => {
                self.rest.healthcheck = None;
                self.health_bytes = 0;
            }
            Note::Healthcheck(Some((check, command))) => {
                let command = command.argv(shell)?;
                scope.budget.keep(&command)?;
                self.health_bytes = command.iter().map(|word| word.len() + 1).sum();
                self.rest.healthcheck = Some(Healthcheck { command, ..check.clone() });
            }
        }
        self.check()
    }

    fn label(&mut self, name: String, value: String) {
        let length = name.len();
        self.bytes += length + value.len();
        self.bytes -= self.rest.labels.insert(name, value).map_or(0, |old| length + old.len());
    }

    fn check(&self) -> Outcome {
        if self.bytes + self.health_bytes + self.rest.stop_signal.as_ref().map_or(0, String::len)
            > limits::NOTES
        {
            let limit = limits::NOTES >> 10;
            return Err(format!("the image's labels, ports, volumes and health check are over {limit} KiB"));
        }
        Ok(())
    }
}

/// The bytes that it adds.
fn added(set: &mut BTreeSet<String>, item: String) -> usize {
    let length = item.len();
    if set.insert(item) { length } else { 0 }
}

fn ports(word: &str) -> Outcome<impl Iterator<Item = String>> {
    let (numbers, protocol) = word.split_once('/').unwrap_or((word, "tcp"));
    // Docker takes a mapping, and ignores the host's side.
    let numbers = numbers.rsplit(':').next().unwrap_or_default();
    let (low, high) = numbers.split_once('-').unwrap_or((numbers, numbers));
    match (low.parse::<u16>(), high.parse::<u16>(), protocol.to_ascii_lowercase()) {
        (Ok(low), Ok(high), protocol)
            if low <= high && matches!(protocol.as_str(), "tcp" | "udp" | "sctp") =>
        {
            Ok((low..=high).map(move |port| format!("{port}/{protocol}")))
        }
        _ => Err(format!("`{}` is not a port; write 80, 53/udp or 8000-8010", show(word))),
    }
}

fn signal(text: String) -> Outcome<String> {
    let upper = text.to_ascii_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let within = |number: &str, most| number.parse::<u8>().is_ok_and(|number| (1..=most).contains(&number));
    let offset = name.strip_prefix("RTMIN+").or(name.strip_prefix("RTMAX-"));
    if within(&text, 64)
        || offset.is_some_and(|n| within(n, 15))
        || SIGNALS.split(' ').any(|known| known == name)
    {
        return Ok(text);
    }
    Err(format!("`{}` is not a signal; write a name such as SIGTERM, or a number", show(&text)))
}
