//! What a command inherits from its image, template and sandbox, and the checks on a request for one.

use crate::error::{Error, Result};
use crate::refuse;
use brood_api::{Command, Env, ErrorCode, Network, limits};
use brood_image::Config;
use brood_wire::command::Spec;
use brood_wire::task::Task;
use serde::{Deserialize, Serialize};

const MAX_ARGV_BYTES: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 4096;
/// For a template's defaults as JSON. Each of its sandboxes has them in its label, which must fit into one message to
/// the worker, beside the largest record and the largest environment.
const MAX_TEMPLATE_BYTES: usize = 768 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Defaults {
    env: Env,
    user: String,
    workdir: String,
    #[serde(default)]
    pub origin: Origin,
    /// Fields that a later release has added, which are written back as they came.
    #[serde(flatten)]
    unknown: serde_json::Map<String, serde_json::Value>,
}

/// What a sandbox's template said. The template may be gone when the sandbox is saved or given another policy.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub config: Config,
    pub env: Env,
    pub network: Network,
    pub kernel: Option<String>,
}

pub fn check_env(env: &Env) -> Result<()> {
    let code = if limits::env_bytes(env) > limits::MAX_ENV_BYTES {
        ErrorCode::TooLarge
    } else {
        ErrorCode::BadRequest
    };
    limits::env(env).map_err(|why| Error::new(code, why))
}

impl Defaults {
    pub fn of_template(origin: Origin) -> Self {
        let image = &origin.config;
        let pairs = image.env.iter().filter_map(|entry| entry.split_once('='));
        let mut env: Env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        env.extend(origin.env.clone());
        let workdir = format!("/{}", image.working_dir.trim_start_matches('/'));
        Self { env, user: image.user.clone(), workdir, origin, unknown: Default::default() }
    }

    pub fn env(&self) -> &Env {
        &self.env
    }

    pub fn with_env(&self, env: &Env) -> Self {
        let mut merged = self.clone();
        merged.env.extend(env.clone());
        merged
    }

    /// The template's variables and the sandbox's own are checked apart, since each set has the whole limit.
    pub fn check(&self) -> Result<()> {
        check_names(&self.user, &self.workdir)?;
        let inherited = Self::of_template(self.origin.clone()).env;
        check_env(&inherited)?;
        let mut own = self.env.clone();
        own.retain(|name, value| inherited.get(name) != Some(value));
        check_env(&own)
    }

    /// Checks that a template leaves room in its sandboxes' labels.
    pub fn check_size_for_template(&self) -> Result<()> {
        let json = serde_json::to_vec(self).expect("defaults are plain data");
        if json.len() > MAX_TEMPLATE_BYTES {
            refuse!(
                TooLarge,
                "the image's ENV, ENTRYPOINT and CMD and the template's variables and policy are together over the \
                 limit of {MAX_TEMPLATE_BYTES} bytes of JSON"
            );
        }
        Ok(())
    }

    /// Checks a command, and fills in what it leaves out.
    ///
    /// As in Docker, `run` creates whichever working directory it is given, and `exec` only the image's.
    pub fn resolve(&self, command: &Command, is_run: bool) -> Result<Spec> {
        if command.argv.is_empty() {
            refuse!(BadRequest, "no command was given, and the image supplies none");
        }
        if command.argv.iter().any(|argument| argument.contains('\0')) {
            refuse!(BadRequest, "an argument has a NUL in it");
        }
        if command.argv.iter().map(|argument| argument.len() + 1).sum::<usize>() > MAX_ARGV_BYTES {
            refuse!(TooLarge, "the arguments are over the limit of {MAX_ARGV_BYTES} bytes");
        }
        if command.timeout_ms == Some(0) {
            refuse!(BadRequest, "the timeout is 0; leave it out for no timeout");
        }
        if command.tty.is_some_and(|size| size.rows == 0 || size.columns == 0) {
            refuse!(BadRequest, "a terminal has at least one row and one column");
        }
        check_env(&command.env)?;
        let user = command.user.as_ref().filter(|user| !user.is_empty()).unwrap_or(&self.user).clone();
        let workdir = command.workdir.as_ref().unwrap_or(&self.workdir).clone();
        check_names(&user, &workdir)?;
        let env = self.env.iter().chain(&command.env);
        Ok(Spec {
            argv: command.argv.clone(),
            env: env.map(|(name, value)| (name.clone(), value.clone())).collect(),
            create_workdir: workdir != "/" && (is_run || command.workdir.is_none()),
            user,
            workdir,
            stdin: command.stdin || command.input.is_some(),
            timeout_ms: command.timeout_ms,
            tty: command.tty.map(Into::into),
            ..Spec::default()
        })
    }

    /// Makes the spec that has the agent carry out a task. A connection depends on no user or folder.
    pub fn task(&self, task: Task, user: Option<String>) -> Result<Spec> {
        let is_connection = matches!(task, Task::Connect(_));
        let user = match user {
            _ if is_connection => String::new(),
            Some(user) if !user.is_empty() => user,
            _ => self.user.clone(),
        };
        let workdir = if is_connection { "/".into() } else { self.workdir.clone() };
        check_names(&user, &workdir)?;
        let stdin = task.takes_input();
        let create_workdir = workdir != "/";
        Ok(Spec { user, workdir, create_workdir, stdin, task: Some(task), ..Spec::default() })
    }
}

fn check_names(user: &str, workdir: &str) -> Result<()> {
    if [user, workdir].iter().any(|name| name.len() > MAX_NAME_BYTES || name.contains('\0')) {
        refuse!(BadRequest, "the user or working directory has a NUL, or is over {MAX_NAME_BYTES} bytes");
    }
    if !workdir.starts_with('/') {
        refuse!(BadRequest, "the working directory {workdir:?} is not an absolute path");
    }
    Ok(())
}

/// Works out what `run` starts, by Docker's rule.
pub fn run_argv(image: &Config, entrypoint: Option<Vec<String>>, argv: Vec<String>) -> Vec<String> {
    let argv = if argv.is_empty() && entrypoint.as_ref().is_none_or(Vec::is_empty) {
        image.cmd.clone()
    } else {
        argv
    };
    let entrypoint = entrypoint.unwrap_or_else(|| image.entrypoint.clone());
    // `ENTRYPOINT [""]` is how an image drops its parent's.
    if entrypoint == [""] { argv } else { [entrypoint, argv].concat() }
}

#[test]
fn a_templates_variables_and_a_sandboxs_own_each_have_the_whole_limit() {
    let env_of = |name: &str, bytes: usize| Env::from([(name.into(), "x".repeat(bytes - name.len() - 2))]);
    let check = |inherited_bytes, own_bytes| {
        let origin = Origin { env: env_of("INHERITED", inherited_bytes), ..Origin::default() };
        Defaults::of_template(origin).with_env(&env_of("OWN", own_bytes)).check().map_err(|error| error.code)
    };
    let limit = limits::MAX_ENV_BYTES;
    assert_eq!(check(limit, limit), Ok(()));
    assert_eq!(check(limit + 1, 100), Err(ErrorCode::TooLarge));
    assert_eq!(check(100, limit + 1), Err(ErrorCode::TooLarge));
}
