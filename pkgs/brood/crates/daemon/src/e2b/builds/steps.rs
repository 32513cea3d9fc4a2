//! From E2B's steps to those of our builder. They look like a Dockerfile's, but run as `user`, in its home.

use crate::defaults::check_env;
use crate::dockerfile::{Foundation, Recipe};
use crate::e2b::unsupported;
use crate::error::{bad_request, refuse};
use crate::tasks::checked;
use crate::uploads::Archive;
use anyhow::{Context, Result};
use brood_api::{Env, Startup};
use brood_dockerfile::{Action, Base, Config, Copy, Run, Step, Substituter, clip};
use brood_image::CONTEXT_FOLDER;
use brood_wire::command::{DEFAULT_PATH, LOGIN_USER};
use serde::Deserialize;
use std::collections::BTreeSet;
use std::sync::Arc;

const MAX_STEPS: usize = 256;
const MAX_USER: usize = 256;
/// E2B's.
const READY_TIMEOUT_MS: u64 = 10 * 60 * 1000;

/// Runs `$1` in a login shell. With `$2`, that begins in the user's home.
const LOGIN: &str =
    r#"[ -z "$2" ] || cd; command -v bash >/dev/null && exec bash -l -c "$1"; exec sh -l -c "$1""#;

/// Makes the user `$1` unless it exists, without the tools for that, which many images lack. With `$2`, it may use sudo.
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

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Given {
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    force: Option<bool>,
}

pub fn hashes(steps: &[Given]) -> BTreeSet<String> {
    steps.iter().filter_map(|step| step.files_hash.clone()).collect()
}

pub fn sets_workdir(steps: &[Given]) -> bool {
    steps.iter().any(|step| step.r#type.eq_ignore_ascii_case("WORKDIR"))
}

fn shell(script: &str, first: &str, second: bool) -> Vec<String> {
    ["/bin/sh", "-c", script, "sh", first, if second { "yes" } else { "" }].map(String::from).into()
}

pub fn startup(command: Option<String>, ready: Option<String>, is_at_home: bool) -> Option<Startup> {
    let [command, ready] = [command, ready.map(without_ss)].map(|text| {
        text.filter(|text| !text.is_empty()).map_or(Vec::new(), |text| shell(LOGIN, &text, is_at_home))
    });
    (!command.is_empty() || !ready.is_empty()).then_some(Startup {
        command,
        ready,
        timeout_ms: Some(READY_TIMEOUT_MS),
    })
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
    given: Vec<Given>,
    archives: Vec<(String, Archive)>,
    force: bool,
) -> Result<Recipe> {
    if given.len() > MAX_STEPS {
        refuse!(TooLarge, "the build is over the limit of {MAX_STEPS} steps");
    }
    let forced = given.iter().position(|step| step.force == Some(true)).map(|index| index + 1);
    let is_new = matches!(foundation, Foundation::Image(_));
    let archives = archives.into_iter().map(|(hash, file)| (archive_name(&hash), file)).collect();
    let steps = Arc::new(move |config: &mut Config| plan(&given, is_new, config));
    Ok(Recipe { foundation, steps, archives, fresh_from: if force { Some(0) } else { forced } })
}

fn archive_name(hash: &str) -> String {
    format!("files {hash}")
}

fn plan(given: &[Given], is_new: bool, config: &mut Config) -> Result<Vec<Step>> {
    let pairs = config.env.iter().filter_map(|entry| entry.split_once('='));
    let mut env = Env::from([("PATH".into(), DEFAULT_PATH.into())]);
    env.extend(pairs.map(|(name, value)| (name.into(), value.into())));
    let workdir = if is_new { String::new() } else { config.working_dir.clone() };
    let mut state = State { user: config.user.clone(), workdir, env, substituter: Substituter::default() };
    let mut steps = Vec::new();
    if is_new || state.user.is_empty() {
        state.user = LOGIN_USER.into();
        let action = state.as_root(shell(ADD_USER, LOGIN_USER, true));
        steps.push(Step { line: 0, text: format!("USER {LOGIN_USER}"), action });
    }
    for (line, step) in (1..).zip(given) {
        let text = clip(&format!("{} {}", step.r#type, step.args.join(" ")), 200);
        let action = state.follow(step).with_context(|| format!("step {line}: {text}"))?;
        steps.extend(action.map(|action| Step { line, text, action }));
    }
    config.env = state.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    (config.user, config.working_dir) = (state.user, state.workdir);
    Ok(steps)
}

struct State {
    user: String,
    /// Empty for the user's home.
    workdir: String,
    env: Env,
    substituter: Substituter,
}

impl State {
    fn run(&self, argv: Vec<String>, user: &str, workdir: &str) -> Action {
        let (user, workdir) = (user.into(), format!("/{}", workdir.trim_start_matches('/')));
        Action::Run(Run { argv, script: None, env: self.env.clone(), user, workdir, network: true })
    }

    fn as_root(&self, argv: Vec<String>) -> Action {
        self.run(argv, "0", "/")
    }

    /// E2B expands them in a shell of root's.
    fn variables(&self) -> Env {
        let roots = [("HOME", "/root"), ("USER", "root")].map(|(name, value)| (name.into(), value.into()));
        roots.into_iter().chain(self.env.clone()).collect()
    }

    fn absolute(&mut self, path: &str, usual: &str) -> Result<String> {
        let variables = self.variables();
        let path = self.substituter.expand(path, &variables).map_err(bad_request)?;
        let folder = if self.workdir.is_empty() { usual } else { &self.workdir };
        checked(if path.starts_with('/') { path } else { format!("{}/{path}", folder.trim_end_matches('/')) })
    }

    fn follow(&mut self, step: &Given) -> Result<Option<Action>> {
        let argument =
            |index: usize| step.args.get(index).map(String::as_str).filter(|text| !text.is_empty());
        let first = || argument(0).ok_or_else(|| bad_request("it has no argument".into()));
        Ok(match &*step.r#type.to_ascii_uppercase() {
            "RUN" => {
                let argv = shell(LOGIN, first()?, self.workdir.is_empty());
                Some(self.run(argv, argument(1).unwrap_or(&self.user), &self.workdir))
            }
            "USER" if first()?.len() > MAX_USER => refuse!(BadRequest, "the user is over {MAX_USER} bytes"),
            "USER" => {
                self.user = first()?.into();
                let is_name = self.user.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
                    && self.user.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
                let may_sudo = argument(1) == Some("true");
                (is_name && self.user != "root").then(|| self.as_root(shell(ADD_USER, &self.user, may_sudo)))
            }
            "WORKDIR" => {
                self.workdir = self.absolute(first()?, "/")?;
                Some(Action::MakeFolder { path: self.workdir.clone(), user: self.user.clone() })
            }
            "ENV" | "ARG" => {
                let (pairs, []) = step.args.as_chunks() else {
                    refuse!(BadRequest, "a name lacks its value")
                };
                let before = self.variables();
                for [name, value] in pairs {
                    self.env
                        .insert(name.clone(), self.substituter.expand(value, &before).map_err(bad_request)?);
                }
                check_env(&self.env)?;
                None
            }
            "COPY" | "ADD" => {
                let (Some(to), Some(hash)) = (argument(1), &step.files_hash) else {
                    refuse!(BadRequest, "it lacks its destination or its `filesHash`");
                };
                let mode = |text| u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o7777);
                let chmod = argument(3)
                    .map(|text| mode(text).ok_or_else(|| bad_request("its mode is not octal".into())));
                // The archive has only what a pattern matched, so all below the pattern's folder is wanted.
                let plain: Vec<_> =
                    first()?.split('/').take_while(|part| !part.contains(['*', '?', '[', '{'])).collect();
                let home = if self.user == "root" { "/root".into() } else { format!("/home/{}", self.user) };
                let to = self.absolute(to, &home)?;
                Some(Action::Copy(Copy {
                    from: Some(Base::Image(archive_name(hash))),
                    sources: vec![format!("{CONTEXT_FOLDER}/{}", plain.join("/"))],
                    inline: Vec::new(),
                    destination: if to.ends_with("/.") { to + "/" } else { to },
                    chown: Some(argument(2).unwrap_or(&self.user).into()),
                    chmod: chmod.transpose()?,
                    unpack: false,
                }))
            }
            _ => return Err(unsupported("steps of this type")),
        })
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
