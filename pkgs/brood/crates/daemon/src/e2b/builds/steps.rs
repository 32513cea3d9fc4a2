//! Translates E2B's steps into those of our builder. They look like a Dockerfile's, but run as `user`, in its home.

use super::messages::GivenStep;
use crate::e2b::errors::unsupported;
use brood_api::{Env, Startup};
use brood_core::state::db::BuildRecord;
use brood_core::state::defaults::check_env;
use brood_core::templates::recipe::{Foundation, Recipe};
use brood_core::templates::uploads::Archive;
use brood_core::vm::tasks::checked;
use brood_core::{Context, Error, Result, refuse};
use brood_dockerfile::{Action, Base, Config, Copy, Run, Step, Substituter, clip};
use brood_image::CONTEXT_FOLDER;
use brood_wire::command::{DEFAULT_PATH, LOGIN_USER};
use std::collections::BTreeSet;
use std::sync::Arc;

const MAX_STEPS: usize = 256;
const MAX_USER: usize = 256;
/// E2B gives a template's ready command this long.
const READY_TIMEOUT_MS: u64 = 10 * 60 * 1000;

/// This script runs `$1` in a login shell. With `$2`, the shell begins in the user's home.
const LOGIN: &str =
    r#"[ -z "$2" ] || cd; command -v bash >/dev/null && exec bash -l -c "$1"; exec sh -l -c "$1""#;

/// This script makes the user `$1` unless it exists. It edits the files itself, because many images lack `useradd`.
/// With `$2`, the user may use sudo.
const ADD_USER: &str = r#"set -e
if ! cut -d: -f1 /etc/passwd | grep -qxF -e "$1"; then
  id=1000
  while cut -d: -f3 /etc/passwd /etc/group | grep -qx $id; do id=$((id + 1)); done
  echo "$1:x:$id:$id::/home/$1:$(command -v bash || echo /bin/sh)" >>/etc/passwd
  cut -d: -f1 /etc/group | grep -qxF -e "$1" || echo "$1:x:$id:" >>/etc/group
  [ ! -e /etc/shadow ] || echo "$1:*:::::::" >>/etc/shadow
  mkdir -p "/home/$1"
  [ ! -d /etc/skel ] || cp -R /etc/skel/. "/home/$1"
  chown -R $id:$id "/home/$1"
fi
if [ -n "$2" ]; then
  mkdir -p /etc/sudoers.d
  echo "$1 ALL=(ALL:ALL) NOPASSWD: ALL" >"/etc/sudoers.d/$1"
  chmod 440 "/etc/sudoers.d/$1"
fi"#;

pub fn hashes(steps: &[GivenStep]) -> BTreeSet<String> {
    steps.iter().filter_map(|step| step.files_hash.clone()).collect()
}

pub fn sets_workdir(steps: &[GivenStep]) -> bool {
    steps.iter().any(|step| step.kind.eq_ignore_ascii_case("WORKDIR"))
}

/// Returns the command line for one of the scripts above. Its argument is never pasted into it, so it needs no quotes.
fn shell(script: &str, argument: &str, flag: bool) -> Vec<String> {
    ["/bin/sh", "-c", script, "sh", argument, if flag { "yes" } else { "" }].map(String::from).into()
}

pub fn startup(command: Option<String>, ready: Option<String>, is_at_home: bool) -> Option<Startup> {
    let in_login_shell = |text: Option<String>| match text {
        Some(text) if !text.is_empty() => shell(LOGIN, &text, is_at_home),
        _ => Vec::new(),
    };
    let command = in_login_shell(command);
    let ready = in_login_shell(ready.map(without_ss));
    if command.is_empty() && ready.is_empty() {
        return None;
    }
    Some(Startup { command, ready, timeout_ms: Some(READY_TIMEOUT_MS) })
}

/// The SDKs' `wait_for_port` runs `ss`, which E2B installs into every template and we do not.
fn without_ss(command: String) -> String {
    let forms = [(r#"[ -n "$(ss -Htuln sport = :"#, r#")" ]"#), ("ss -tuln | grep :", "")];
    let port = |(before, after)| {
        command.strip_prefix::<&str>(before)?.strip_suffix::<&str>(after)?.parse::<u16>().ok()
    };
    match forms.into_iter().find_map(port) {
        Some(port) => format!("cat /proc/net/tcp* /proc/net/udp* | grep -qE ':{port:04X} 0+:0000 0[A7] '"),
        None => command,
    }
}

pub fn recipe(
    foundation: Foundation,
    given: Vec<GivenStep>,
    archives: Vec<(String, Archive)>,
    force: bool,
    record: BuildRecord,
    other_names: Vec<String>,
) -> Result<Recipe> {
    if given.len() > MAX_STEPS {
        refuse!(TooLarge, "the build is over the limit of {MAX_STEPS} steps");
    }
    let first_forced = given.iter().position(|step| step.force == Some(true)).map(|index| index + 1);
    let is_from_image = matches!(foundation, Foundation::Image(_));
    let archives = archives.into_iter().map(|(hash, file)| (archive_name(&hash), file)).collect();
    let steps = Arc::new(move |config: &mut Config| plan(&given, is_from_image, config));
    let fresh_from = if force { Some(0) } else { first_forced };
    Ok(Recipe { foundation, steps, archives, fresh_from, record, other_names })
}

fn archive_name(hash: &str) -> String {
    format!("files {hash}")
}

/// Returns our builder's steps, and leaves in `config` the user, the folder and the variables that they end with.
fn plan(given: &[GivenStep], is_from_image: bool, config: &mut Config) -> Result<Vec<Step>> {
    let pairs = config.env.iter().filter_map(|entry| entry.split_once('='));
    let mut env = Env::from([("PATH".into(), DEFAULT_PATH.into())]);
    env.extend(pairs.map(|(name, value)| (name.into(), value.into())));
    let workdir = if is_from_image { String::new() } else { config.working_dir.clone() };
    let mut planner =
        Planner { user: config.user.clone(), workdir, env, substituter: Substituter::default() };
    let mut steps = Vec::new();
    if is_from_image || planner.user.is_empty() {
        planner.user = LOGIN_USER.into();
        let action = planner.as_root(shell(ADD_USER, LOGIN_USER, true));
        steps.push(Step { line: 0, text: format!("USER {LOGIN_USER}"), action });
    }
    for (line, step) in (1..).zip(given) {
        let text = clip(&format!("{} {}", step.kind, step.args.join(" ")), 200);
        let action = planner.translate(step).with_context(|| format!("step {line}: {text}"))?;
        steps.extend(action.map(|action| Step { line, text, action }));
    }
    config.env = planner.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    config.user = planner.user;
    config.working_dir = planner.workdir;
    Ok(steps)
}

/// What the steps so far have set for those that follow.
struct Planner {
    user: String,
    /// An empty folder stands for the user's home.
    workdir: String,
    env: Env,
    substituter: Substituter,
}

impl Planner {
    fn run(&self, argv: Vec<String>, user: &str, workdir: &str) -> Action {
        let workdir = format!("/{}", workdir.trim_start_matches('/'));
        Action::Run(Run {
            argv,
            script: None,
            env: self.env.clone(),
            user: user.into(),
            workdir,
            network: true,
        })
    }

    fn as_root(&self, argv: Vec<String>) -> Action {
        self.run(argv, "0", "/")
    }

    /// Returns the variables that a step's arguments may use. E2B expands them in a shell of root's.
    fn variables(&self) -> Env {
        let roots = [("HOME", "/root"), ("USER", "root")].map(|(name, value)| (name.into(), value.into()));
        roots.into_iter().chain(self.env.clone()).collect()
    }

    /// Expands a path. A relative one starts at the working folder, or at `default_folder` if none is set.
    fn absolute(&mut self, path: &str, default_folder: &str) -> Result<String> {
        let variables = self.variables();
        let path = self.substituter.expand(path, &variables).map_err(Error::bad_request)?;
        let folder = if self.workdir.is_empty() { default_folder } else { &self.workdir };
        checked(if path.starts_with('/') { path } else { format!("{}/{path}", folder.trim_end_matches('/')) })
    }

    /// Returns `None` for a step that only changes what later steps see.
    fn translate(&mut self, step: &GivenStep) -> Result<Option<Action>> {
        match &*step.kind.to_ascii_uppercase() {
            "RUN" => {
                let argv = shell(LOGIN, first_argument(step)?, self.workdir.is_empty());
                let user = argument(step, 1).unwrap_or(&self.user);
                Ok(Some(self.run(argv, user, &self.workdir)))
            }
            "USER" => self.set_user(step),
            "WORKDIR" => {
                self.workdir = self.absolute(first_argument(step)?, "/")?;
                Ok(Some(Action::MakeFolder { path: self.workdir.clone(), user: self.user.clone() }))
            }
            "ENV" | "ARG" => {
                self.set_variables(step)?;
                Ok(None)
            }
            "COPY" | "ADD" => self.copy(step).map(Some),
            _ => Err(unsupported("steps of this type")),
        }
    }

    fn set_user(&mut self, step: &GivenStep) -> Result<Option<Action>> {
        let user = first_argument(step)?;
        if user.len() > MAX_USER {
            refuse!(BadRequest, "the user is over {MAX_USER} bytes");
        }
        self.user = user.into();
        // A number, or a user with a group, is no account to make.
        let is_name = user.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && user.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
        if !is_name || user == "root" {
            return Ok(None);
        }
        let may_sudo = argument(step, 1) == Some("true");
        Ok(Some(self.as_root(shell(ADD_USER, user, may_sudo))))
    }

    fn set_variables(&mut self, step: &GivenStep) -> Result<()> {
        let (pairs, []) = step.args.as_chunks() else { refuse!(BadRequest, "a name lacks its value") };
        let before = self.variables();
        for [name, value] in pairs {
            let value = self.substituter.expand(value, &before).map_err(Error::bad_request)?;
            self.env.insert(name.clone(), value);
        }
        check_env(&self.env)?;
        Ok(())
    }

    /// The step's arguments are the source, the destination, the owner and the mode.
    fn copy(&mut self, step: &GivenStep) -> Result<Action> {
        let (Some(destination), Some(hash)) = (argument(step, 1), &step.files_hash) else {
            refuse!(BadRequest, "it lacks its destination or its `filesHash`");
        };
        // The archive has only what a pattern matched, so all below the pattern's folder is wanted.
        let source = first_argument(step)?;
        let before_pattern: Vec<_> =
            source.split('/').take_while(|part| !part.contains(['*', '?', '[', '{'])).collect();
        let home = if self.user == "root" { "/root".into() } else { format!("/home/{}", self.user) };
        let mut destination = self.absolute(destination, &home)?;
        if destination.ends_with("/.") {
            destination.push('/');
        }
        Ok(Action::Copy(Copy {
            from: Some(Base::Image(archive_name(hash))),
            sources: vec![format!("{CONTEXT_FOLDER}/{}", before_pattern.join("/"))],
            inline: Vec::new(),
            destination,
            chown: Some(argument(step, 2).unwrap_or(&self.user).into()),
            chmod: argument(step, 3).map(parse_mode).transpose()?,
            unpack: false,
        }))
    }
}

/// An empty argument counts as missing, because the SDKs send one for an option that was left out.
fn argument(step: &GivenStep, index: usize) -> Option<&str> {
    step.args.get(index).map(String::as_str).filter(|text| !text.is_empty())
}

fn first_argument(step: &GivenStep) -> Result<&str> {
    argument(step, 0).ok_or_else(|| Error::bad_request("it has no argument"))
}

fn parse_mode(text: &str) -> Result<u32> {
    match u32::from_str_radix(text, 8) {
        Ok(mode) if mode <= 0o7777 => Ok(mode),
        _ => refuse!(BadRequest, "its mode is not octal"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn planned(steps: serde_json::Value) -> Result<(Vec<Step>, Config)> {
        let mut config =
            Config { env: vec!["PATH=/bin".into()], working_dir: "/theirs".into(), ..Config::default() };
        Ok((plan(&serde_json::from_value::<Vec<_>>(steps)?, true, &mut config)?, config))
    }

    #[test]
    fn steps_begin_as_user_at_home_and_their_text_stays_text() {
        let (steps, config) = planned(json!([
            {"type": "COPY", "args": ["src/**/*.py", "app"], "filesHash": "h"},
            {"type": "ENV", "args": ["PATH", "/opt:$PATH", "ODD", "a\\ \"b\" $(c)\n"]},
            {"type": "WORKDIR", "args": ["srv"]},
            {"type": "RUN", "args": ["echo \"$1\"", "root"]},
        ]))
        .unwrap();
        assert_eq!(Vec::from_iter(steps.iter().map(|step| step.line)), [0, 1, 3, 4]);
        let (Action::Copy(copy), Action::Run(run)) = (&steps[1].action, &steps[3].action) else { panic!() };
        assert_eq!([&copy.sources[0], &copy.destination], ["context/src", "/home/user/app"]);
        assert_eq!([&run.argv[4], &run.user, &run.workdir], ["echo \"$1\"", "root", "/srv"]);
        assert_eq!(config.env, ["ODD=a\\ \"b\" $(c)\n", "PATH=/opt:/bin"]);
        assert_eq!([config.user, config.working_dir], ["user", "/srv"]);
    }

    #[test]
    fn what_doubles_with_each_step_is_soon_refused() {
        for step in [
            json!({"type": "WORKDIR", "args": ["$PATH$PATH/x"]}),
            json!({"type": "ENV", "args": ["PATH", "$PATH$PATH"]}),
        ] {
            let grow = [json!({"type": "ENV", "args": ["PATH", "relative-and-long"]})];
            assert!(planned(grow.into_iter().chain(std::iter::repeat_n(step, 255)).collect()).is_err());
        }
    }

    #[test]
    fn a_step_that_cannot_be_followed_is_named() {
        for (kind, args) in [("VOLUME", &["/v"][..]), ("RUN", &[]), ("ENV", &["A"]), ("COPY", &["a", "b"])] {
            let error = planned(json!([{"type": kind, "args": args}])).unwrap_err();
            assert!(error.to_string().starts_with(&format!("step 1: {kind}")), "{error}");
        }
    }
}
