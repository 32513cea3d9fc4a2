//! Follows one stage's instructions, keeping its variables and configuration.

use crate::command::Command;
use crate::copy::absolute;
use crate::instruction::{self, Instruction};
use crate::notes::Notes;
use crate::outcome::Outcome;
use crate::plan::{Action, Base, Config, Run};
use crate::scope::Scope;
use crate::text::show;
use brood_api::Env;
use brood_wire::command::DEFAULT_PATH;
use std::collections::BTreeMap;

/// The build's arguments.
pub struct Arguments<'a> {
    pub given: &'a Env,
    pub globals: &'a Env,
    /// For every RUN, with no ARG.
    pub proxies: &'a Env,
}

pub struct State<'a> {
    scope: Scope<'a>,
    config: Config,
    /// Where each variable is in the configuration's list.
    places: BTreeMap<String, usize>,
    notes: Notes,
    own_cmd: bool,
}

impl<'a> State<'a> {
    /// The scope holds a base stage's variables. An image's are only in its configuration.
    pub fn new(mut config: Config, mut scope: Scope<'a>) -> Outcome<Self> {
        if !config.on_build.is_empty() {
            return Err("the base image has ONBUILD instructions, which are not supported; \
                        use a base without them, and write them here"
                .into());
        }
        let Config { user, env, entrypoint, cmd, working_dir, shell, .. } = &config;
        scope.budget.keep([env, entrypoint, cmd, shell].into_iter().flatten().chain([user, working_dir]))?;
        scope.budget.keep(scope.variables.iter().flat_map(|(name, value)| [name, value]))?;
        let notes = Notes::inherit(std::mem::take(&mut config.notes), &mut scope)?;
        let env = std::mem::take(&mut config.env);
        let mut inherited = std::mem::take(&mut scope.variables);
        let mut state = Self { scope, config, places: BTreeMap::new(), notes, own_cmd: false };
        for entry in &env {
            let (name, value) = entry.split_once('=').unwrap_or((entry, ""));
            state.set(name.into(), value.into());
        }
        if !state.places.contains_key("PATH") {
            state.set("PATH".into(), DEFAULT_PATH.into());
        }
        state.scope.variables.append(&mut inherited);
        Ok(state)
    }

    pub fn finish(self) -> (Config, Env) {
        (Config { notes: self.notes.finish(), ..self.config }, self.scope.variables)
    }

    /// `from` is what a COPY's `--from` names.
    pub fn follow(
        &mut self,
        instruction: &Instruction,
        from: Option<Base>,
        args: &Arguments,
    ) -> Outcome<Vec<Action>> {
        match instruction {
            Instruction::Arg(declared) => self.scope.declare(declared, args.given, args.globals)?,
            Instruction::Env(pairs) => {
                for (name, value) in self.scope.pairs(pairs)? {
                    if name.contains('=') {
                        return Err(format!("`{}` cannot name a variable, since it holds =", show(&name)));
                    }
                    self.set(name, value);
                }
            }
            Instruction::User(user) => self.config.user = self.scope.word(user)?,
            Instruction::Workdir(path) => {
                self.config.working_dir = self.path(path)?;
                return self.make_folder(self.config.working_dir.clone()).map(Vec::from_iter);
            }
            Instruction::Shell(shell) => self.config.shell.clone_from(shell),
            Instruction::Entrypoint(command) => {
                self.config.entrypoint = self.argv(command)?;
                if !self.own_cmd {
                    self.config.cmd.clear();
                }
            }
            Instruction::Cmd(command) => {
                self.config.cmd = self.argv(command)?;
                self.own_cmd = true;
            }
            Instruction::Run(run) => return self.run(run, args.proxies),
            Instruction::Copy(request) => {
                self.scope.budget.keep([&self.config.working_dir])?;
                return Ok(vec![Action::Copy(request.expand(
                    from,
                    &self.config.working_dir,
                    &mut self.scope,
                )?)]);
            }
            Instruction::Note(note) => self.notes.add(note, &self.config.shell, &mut self.scope)?,
        }
        Ok(Vec::new())
    }

    fn set(&mut self, name: String, value: String) {
        let entry = format!("{name}={value}");
        match self.places.get(&name) {
            Some(&place) => self.config.env[place] = entry,
            None => {
                self.places.insert(name.clone(), self.config.env.len());
                self.config.env.push(entry);
            }
        }
        self.scope.variables.insert(name, value);
    }

    fn path(&mut self, word: &str) -> Outcome<String> {
        self.scope.budget.keep([&self.config.working_dir])?;
        absolute(&self.config.working_dir, &self.scope.word(word)?)
    }

    fn argv(&mut self, command: &Command) -> Outcome<Vec<String>> {
        let argv = command.argv(&self.config.shell)?;
        self.scope.budget.keep(&argv).map(|()| argv)
    }

    fn make_folder(&mut self, path: String) -> Outcome<Option<Action>> {
        self.scope.budget.keep([&self.config.user])?;
        Ok((path != "/").then(|| Action::MakeFolder { path, user: self.config.user.clone() }))
    }

    fn run(&mut self, run: &instruction::Run, proxies: &Env) -> Outcome<Vec<Action>> {
        let mut actions = Vec::new();
        // A command may count on a mount's folder being there.
        for target in &run.caches {
            let path = self.path(target)?;
            actions.extend(self.make_folder(path)?);
        }
        let (argv, script) = match &run.command {
            Command::Shell(text) if run.script => (Vec::new(), Some(text.clone())),
            command => (self.argv(command)?, None),
        };
        let user = self.config.user.clone();
        let workdir = self.path(".")?;
        let variables = proxies.iter().chain(&self.scope.variables);
        self.scope.budget.keep(variables.clone().flat_map(|(name, value)| [name, value]).chain([&user]))?;
        let mut env = Env::new();
        env.extend(variables.map(|(name, value)| (name.clone(), value.clone())));
        actions.push(Action::Run(Run { argv, script, env, user, workdir, network: run.network }));
        Ok(actions)
    }
}
