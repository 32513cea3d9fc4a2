//! The messages of `process.Process`.

use brood_api::Env;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct Start {
    pub process: Config,
    pub pty: Option<Pty>,
    pub tag: Option<String>,
    pub stdin: Option<bool>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: Env,
    pub cwd: Option<String>,
}

#[derive(Deserialize)]
pub struct Pty {
    pub size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

/// A request that only names its process.
#[derive(Deserialize)]
pub struct Selected {
    pub process: Selector,
}

#[derive(Deserialize)]
pub struct Resize {
    pub process: Selector,
    pub pty: Pty,
}

#[derive(Deserialize)]
pub struct Signal {
    pub process: Selector,
    pub signal: SignalName,
}

/// Any name can be read, so that the handler's refusal can say which signals there are.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(from = "String")]
pub enum SignalName {
    Kill,
    Terminate,
    Other,
}

impl From<String> for SignalName {
    fn from(name: String) -> Self {
        match &*name {
            "SIGNAL_SIGKILL" => Self::Kill,
            "SIGNAL_SIGTERM" => Self::Terminate,
            _ => Self::Other,
        }
    }
}

#[derive(Deserialize)]
pub struct SendInput {
    pub process: Selector,
    pub input: Data,
}

/// Input for a process. A terminal's input takes the same way as that of a pipe.
#[derive(Deserialize)]
pub struct Data {
    #[serde(rename = "stdin", alias = "pty")]
    pub base64: String,
}

/// One message of a stream of input.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputEvent {
    Start(Selected),
    Data { input: Data },
    Keepalive {},
}

/// One message of the stream that follows a process.
#[derive(Serialize)]
pub struct ProcessMessage {
    pub event: ProcessEvent,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ProcessEvent {
    Start { pid: u32 },
    Data(Output),
    End(Exit),
    Keepalive {},
}

/// A piece of output, in base64.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Output {
    Stdout(String),
    Stderr(String),
    Pty(String),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Exit {
    exit_code: i32,
    exited: bool,
    status: String,
    /// envd repeats the status here for a process that did not succeed.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Exit {
    pub fn with_code(code: u8) -> Self {
        let status = format!("exit status {code}");
        let error = (code != 0).then(|| status.clone());
        Self { exit_code: code.into(), exited: true, status, error }
    }

    pub fn by_signal(description: impl std::fmt::Display) -> Self {
        let status = format!("signal: {description}");
        Self { exit_code: -1, exited: false, error: Some(status.clone()), status }
    }
}

#[derive(Serialize)]
pub struct ProcessList {
    pub processes: Vec<ListedProcess>,
}

#[derive(Serialize)]
pub struct ListedProcess {
    pub pid: u32,
    pub tag: Option<String>,
    pub config: Config,
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{from_value, json};

    #[test]
    fn each_event_is_an_object_with_one_field() {
        let killed = "signal: killed";
        let failed = "exit status 3";
        let cases = [
            (ProcessEvent::Start { pid: 7 }, json!({"start": {"pid": 7}})),
            (ProcessEvent::Data(Output::Stdout("aGk=".into())), json!({"data": {"stdout": "aGk="}})),
            (ProcessEvent::Data(Output::Stderr("aGk=".into())), json!({"data": {"stderr": "aGk="}})),
            (ProcessEvent::Data(Output::Pty("aGk=".into())), json!({"data": {"pty": "aGk="}})),
            (ProcessEvent::Keepalive {}, json!({"keepalive": {}})),
            (
                ProcessEvent::End(Exit::with_code(0)),
                json!({"end": {"exitCode": 0, "exited": true, "status": "exit status 0"}}),
            ),
            (
                ProcessEvent::End(Exit::with_code(3)),
                json!({"end": {"exitCode": 3, "exited": true, "status": failed, "error": failed}}),
            ),
            (
                ProcessEvent::End(Exit::by_signal("killed")),
                json!({"end": {"exitCode": -1, "exited": false, "status": killed, "error": killed}}),
            ),
        ];
        for (event, expected) in cases {
            assert_eq!(json!(ProcessMessage { event }), json!({"event": expected}));
        }
    }

    #[test]
    fn a_listed_process_shows_what_it_lacks_as_null() {
        let config = from_value(json!({"cmd": "sh", "later": 1})).unwrap();
        let list = ProcessList { processes: vec![ListedProcess { pid: 7, tag: None, config }] };
        let expected =
            json!({"pid": 7, "tag": null, "config": {"cmd": "sh", "args": [], "envs": {}, "cwd": null}});
        assert_eq!(json!(list), json!({"processes": [expected]}));
    }

    #[test]
    fn a_signal_is_read_by_its_name_and_never_by_its_number() {
        let read = |signal| from_value::<SignalName>(signal).ok();
        assert_eq!(read(json!("SIGNAL_SIGKILL")), Some(SignalName::Kill));
        assert_eq!(read(json!("SIGNAL_SIGTERM")), Some(SignalName::Terminate));
        assert_eq!(read(json!("SIGNAL_UNSPECIFIED")), Some(SignalName::Other));
        assert_eq!(read(json!(9)), None);
    }

    #[test]
    fn input_is_read_for_a_pipe_and_for_a_terminal() {
        for input in [json!({"stdin": "aGk="}), json!({"pty": "aGk="})] {
            let request: SendInput = from_value(json!({"process": {"pid": 7}, "input": input})).unwrap();
            assert!(matches!(request.process, Selector::Pid(7)));
            assert_eq!(request.input.base64, "aGk=");
        }
    }
}
