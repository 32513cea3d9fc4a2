//! The checks that property tests and fuzz targets share.

use brood_api::limits;
use brood_api::reference::Location;
use brood_config::{Config, parse_cpu_list};
use brood_tape::Tape;
use std::time::Duration;

const SAMPLE: &str = r#"kernel = "/k"
memory_overcommit = 1.5
worker_cpus = "0-3,8"
spawn_budget = 2
probe_interval = "10s"
[templates.a]
image = "oci:/a:1"
vcpus = 2
memory_mib = 256
disk_mib = 64
hot = 1
max_hot = 4
max_age = "1h 5s"
limits = { cpus = 0.5, processes = 9 }
env = { A = "1" }
secret_env = { B = "b" }
socket = { command = ["cat"], timeout = "1m" }
"#;

const WORDS: &[&str] = &[
    "0",
    "33",
    "1024",
    "-1",
    "4294967295",
    "nan",
    "inf",
    "0s",
    "25h",
    "1.5y",
    "18446744073709551615s ",
    "1000000000ns",
    "..",
    "=",
    "\\u0000",
    "\\n",
    "\r\n",
    "[]",
    "{}",
    "é",
];

/// A file is refused in one line that names one of its own, or all that it sets is within limits.
pub fn file(tape: &mut Tape) -> bool {
    let bytes = tape.damage(SAMPLE, WORDS);
    let config = match Config::parse(&bytes) {
        Ok(config) => config,
        Err(error) => {
            let (line, why) = error.strip_prefix("line ").and_then(|rest| rest.split_once(": ")).unwrap();
            let lines = 1..=bytes.split(|byte| *byte == b'\n').count();
            assert!(
                lines.contains(&line.parse().unwrap()) && !why.is_empty() && !why.contains('\n'),
                "{error}"
            );
            assert_ne!(bytes, SAMPLE.as_bytes(), "{error}");
            return false;
        }
    };
    assert!(config.kernel.is_absolute() && (0.01..=100.0).contains(&config.memory_overcommit));
    assert!((Duration::from_millis(1)..=Duration::from_hours(24)).contains(&config.probe_interval));
    for (name, template) in &config.templates {
        let request = template.build_request(name);
        assert!(!matches!(request.image.parse().unwrap(), Location::Path(it) if it.path.is_relative()));
        assert!(template.secret_env.values().all(|it| !it.contains('/') && it != ".."));
        assert!(template.socket.iter().all(|socket| !socket.command.is_empty()));
        let timeout = template.socket.as_ref().and_then(|socket| socket.timeout);
        let verdicts = [
            limits::template_name(name),
            limits::env(&request.env),
            limits::sandbox(&template.limits),
            request.vcpus.map_or(Ok(()), limits::vcpus),
            request.memory_mib.map_or(Ok(()), limits::memory),
            request.disk_mib.map_or(Ok(()), limits::disk),
            template.pool().as_ref().map_or(Ok(()), limits::pool),
            timeout.map_or(Ok(()), limits::timeout),
        ];
        verdicts.into_iter().for_each(Result::unwrap);
    }
    true
}

/// A list gives the CPUs that it names, in order and once each.
pub fn cpu_list(tape: &mut Tape) -> bool {
    let words = ["0", "1", "7", "1023", "1024", "65536", "2-5", "0-1023", "-", ",", ",", " ", "\n"];
    let text = String::from_utf8_lossy(&tape.words(&words, 6)).into_owned();
    let Ok(cpus) = parse_cpu_list(&text) else { return false };
    assert!(cpus.is_sorted_by(|a, b| a < b) && cpus.iter().all(|cpu| *cpu < 1024));
    let named: Vec<u16> =
        text.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok()).collect();
    assert!(named.iter().all(|cpu| cpus.contains(cpu)));
    assert_eq!((cpus.first(), cpus.last()), (named.iter().min(), named.iter().max()));
    assert_eq!(parse_cpu_list(&cpus.iter().map(u16::to_string).collect::<Vec<_>>().join(",")), Ok(cpus));
    true
}

#[test]
fn a_file_is_refused_by_line_or_is_within_limits() {
    brood_tape::property(2000, file);
}

#[test]
fn a_cpu_list_gives_what_it_names() {
    brood_tape::property(1000, cpu_list);
}

#[test]
fn a_duration_at_the_edge_of_overflow_is_refused() {
    let parse = |text: &str| Config::parse(format!("probe_interval = '{text}'").as_bytes());
    let in_pieces = format!("{}73709551615s 1000000000ns", "9223372000000000000s ".repeat(2));
    for text in ["18446744073709551615s 1000000000ns", "1844674407 3709551615s 1000000000ns", &in_pieces] {
        assert!(parse(text).unwrap_err().starts_with("line 1: "));
    }
    assert_eq!(parse("23h 59m 60000ms").unwrap().probe_interval, Duration::from_hours(24));
}
