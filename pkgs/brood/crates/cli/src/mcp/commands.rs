//! The tools that run commands.

use super::excerpt::Excerpt;
use super::execution::{Execution, feed};
use super::{Failure, Server, milliseconds};
use crate::client::Body;
use base64::prelude::{BASE64_STANDARD, Engine};
use brood_api::{Command, CommandLog, Env, Exit, Signal, Started};
use bytes::Bytes;
use hyper::Method;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::{Json, tool, tool_router};
use serde::{Deserialize, Serialize};
use std::num::NonZeroU32;

const DEFAULT_TIMEOUT_MS: u64 = 120_000;
const KILL: i32 = 9;
/// Models write for bash, which not every image has.
const SHELL: &str = r#"command -v bash >/dev/null && exec bash -c -- "$1"; exec /bin/sh -c -- "$1""#;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Run {
    sandbox_id: String,
    /// Shell text, for bash if the sandbox has it, and otherwise for /bin/sh.
    command: String,
    /// The working directory, as an absolute path. By default the image's.
    cwd: Option<String>,
    /// Environment variables for this command.
    #[serde(default)]
    env: Env,
    /// A name or a uid. By default the image's, which is usually root.
    user: Option<String>,
    /// After this long, the command and all that it started are killed. By default 120, or never in the background.
    timeout_seconds: Option<NonZeroU32>,
    /// The whole of standard input. By default it is empty.
    stdin: Option<String>,
    /// Answer at once with a command_id and leave the command running, as for a server or a long job.
    #[serde(default)]
    background: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Read {
    sandbox_id: String,
    /// From run_command.
    command_id: u64,
    /// The next_offset of the last call, to get only what is new.
    #[serde(default)]
    offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Kill {
    sandbox_id: String,
    /// From run_command.
    command_id: u64,
}

#[derive(Default, Serialize, JsonSchema)]
struct Output {
    /// Null while it runs. As in a shell, with 124 for a timeout and 128 + N for signal N.
    exit_code: Option<u8>,
    /// Why it ended, if it timed out, ran out of memory or could not start.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<String>,
    stdout: String,
    stderr: String,
    /// How much is left out of stdout and stderr together.
    omitted_bytes: u64,
    /// Of a background command, for read_command_output and kill_command.
    #[serde(skip_serializing_if = "Option::is_none")]
    command_id: Option<u64>,
}

impl Output {
    fn new(exit: Option<Exit>, outputs: [Excerpt; 2]) -> Self {
        let [(stdout, first_gap), (stderr, second_gap)] = outputs.map(Excerpt::finish);
        let (exit_code, message) = exit.map_or((None, None), |exit| (Some(exit.code), exit.message));
        Self { exit_code, message, stdout, stderr, omitted_bytes: first_gap + second_gap, command_id: None }
    }
}

#[derive(Serialize, JsonSchema)]
struct Log {
    #[serde(flatten)]
    output: Output,
    /// The offset for the next call.
    next_offset: u64,
}

#[derive(Serialize, JsonSchema)]
struct Killed {
    /// The id of the command.
    killed: u64,
}

#[tool_router(router = command_tools, vis = "pub(super)")]
impl Server {
    /// Run shell text in a sandbox, and get its exit code and output. Each call has a new shell, so `cd` and
    /// variables do not carry over. Long output loses its middle: to see all of it, redirect it to a file and
    /// use read_file. Set background for anything that does not end by itself.
    #[tool(annotations(title = "Run a command", destructive_hint = true, open_world_hint = true))]
    async fn run_command(&self, Parameters(run): Parameters<Run>) -> Result<Json<Output>, Failure> {
        let route = self.route(&run.sandbox_id).await?;
        let stdin = run.stdin.map(Bytes::from);
        let command = Command {
            argv: ["/bin/sh", "-c", SHELL, "sh", &run.command].map(String::from).into(),
            env: run.env,
            user: run.user,
            workdir: run.cwd,
            timeout_ms: run
                .timeout_seconds
                .map(milliseconds)
                .or((!run.background).then_some(DEFAULT_TIMEOUT_MS)),
            stdin: stdin.is_some(),
            ..Default::default()
        };
        if run.background {
            let started: Started =
                self.client.call(Method::POST, &format!("{route}/commands"), &command).await?;
            feed(&self.client, &route, &started, stdin.as_ref())?;
            return Ok(Json(Output { command_id: Some(started.command), ..Default::default() }));
        }
        let execution = Execution::new(&self.client, &route, stdin, self.options.max_output);
        let (exit, outputs) = execution.run(&command).await?;
        Ok(Json(Output::new(Some(exit), outputs)))
    }

    /// Get what a background command has printed so far, and its exit code if it has ended. It does not wait.
    /// Only about the last megabyte is kept.
    #[tool(annotations(title = "Read a command's output", read_only_hint = true, open_world_hint = false))]
    async fn read_command_output(&self, Parameters(read): Parameters<Read>) -> Result<Json<Log>, Failure> {
        let Read { sandbox_id, command_id, offset } = read;
        let route = self.route(&sandbox_id).await?;
        let log: CommandLog = self
            .client
            .get(&format!("{route}/commands/{command_id}/log?offset={offset}&encoding=base64"))
            .await?;
        let excerpt = |text| BASE64_STANDARD.decode(text).map(|it| Excerpt::of(&it, self.options.max_output));
        let mut output = Output::new(log.exit, [excerpt(log.stdout)?, excerpt(log.stderr)?]);
        output.omitted_bytes += log.offset.saturating_sub(offset);
        Ok(Json(Log { output, next_offset: log.next_offset }))
    }

    /// Kill a background command and all that it started. Its output can still be read.
    #[tool(annotations(title = "Kill a command", destructive_hint = true, open_world_hint = false))]
    async fn kill_command(&self, Parameters(kill): Parameters<Kill>) -> Result<Json<Killed>, Failure> {
        let path = format!("{}/commands/{}/signal", self.route(&kill.sandbox_id).await?, kill.command_id);
        self.client.tell(Method::POST, &path, Body::json(&Signal { signal: KILL })?).await?;
        Ok(Json(Killed { killed: kill.command_id }))
    }
}
