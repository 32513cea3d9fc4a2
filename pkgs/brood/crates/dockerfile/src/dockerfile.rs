//! A parsed file, and the plan that it gives with a build's arguments.

use crate::graph::{self, Graph};
use crate::instruction::Instruction;
use crate::limits::Budget;
use crate::outcome::At;
use crate::plan::{Base, Config, Error, Plan, Stage, Step};
use crate::scope::Scope;
use crate::sections::{Entry, ParsedFile};
use crate::stage::{Arguments, State};
use crate::text::show;
use brood_api::Env;
use std::collections::{BTreeMap, BTreeSet};

const PROXIES: [&str; 5] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"];

pub struct Dockerfile {
    file: ParsedFile,
}

impl Dockerfile {
    pub fn parse(text: &str) -> Result<Self, Error> {
        Ok(Self { file: ParsedFile::parse(text)? })
    }

    /// The images that the target starts or copies from, each once, with the first line that names it.
    pub fn images(&self, args: &Env, target: Option<&str>) -> Result<Vec<(usize, String)>, Error> {
        Ok(Graph::new(&self.file, args, target, &mut Budget::default())?.images)
    }

    /// `configs` has an entry for each of [`Self::images`].
    pub fn plan(
        &self,
        args: &Env,
        target: Option<&str>,
        configs: &BTreeMap<String, Config>,
    ) -> Result<Plan, Error> {
        let mut budget = Budget::default();
        let graph = Graph::new(&self.file, args, target, &mut budget)?;
        let arguments = Arguments { given: args, globals: &graph.globals, proxies: &proxies(args) };
        let mut plan = Plan { stages: Vec::new(), warnings: self.undeclared(args) };
        // By a stage's place in the file, its place in the plan. And by that, its last variables.
        let mut places = vec![0; self.file.sections.len()];
        let mut scopes = Vec::<Env>::new();
        for &index in &graph.order {
            places[index] = plan.stages.len();
            let section = &self.file.sections[index];
            let uses = &graph.uses[index];
            let renumber = |(_, base): &(usize, Base)| match base {
                Base::Stage(index) => Base::Stage(places[*index]),
                other => other.clone(),
            };
            let base = renumber(&uses[0]);
            let mut sources = uses[1..].iter().peekable();
            let (config, variables) = match &base {
                Base::Scratch => Default::default(),
                Base::Stage(place) => (plan.stages[*place].config.clone(), scopes[*place].clone()),
                Base::Image(name) => {
                    let config = configs.get(name).ok_or_else(|| format!("{} was not pulled", show(name)));
                    (config.at(section.line)?.clone(), Env::new())
                }
            };
            let scope = Scope { variables, escape: self.file.escape, budget: &mut budget };
            let mut state = State::new(config, scope).at(section.line)?;
            let mut steps = Vec::new();
            for &Entry { line, ref title, ref instruction } in &section.entries {
                let from = sources.next_if(|source| source.0 == line).map(renumber);
                let actions = state.follow(instruction, from, &arguments).at(line)?;
                steps.extend(actions.into_iter().map(|action| Step { line, text: title.clone(), action }));
                if matches!(instruction, Instruction::Run(run) if !run.caches.is_empty()) {
                    plan.warnings.push(format!(
                        "line {line}: a cache mount is an ordinary folder here, and its content stays in the image"
                    ));
                }
            }
            let (config, variables) = state.finish();
            scopes.push(variables);
            plan.stages.push(Stage { line: section.line, base, steps, config });
        }
        Ok(plan)
    }

    fn undeclared(&self, args: &Env) -> Vec<String> {
        let entries = self.file.sections.iter().flat_map(|section| &section.entries);
        let local = entries.filter_map(|entry| match &entry.instruction {
            Instruction::Arg(declared) => Some(declared),
            _ => None,
        });
        let declared = self.file.globals.iter().map(|(_, declared)| declared).chain(local).flatten();
        let automatic = graph::automatic("", args);
        let known: BTreeSet<_> = declared.map(|(name, _)| name).chain(automatic.keys()).collect();
        let unused = args.keys().filter(|name| !known.contains(name) && !is_proxy(name));
        unused.map(|name| format!("no ARG declares the build argument {}", show(name))).collect()
    }
}

fn is_proxy(name: &str) -> bool {
    PROXIES.iter().any(|proxy| proxy.eq_ignore_ascii_case(name))
}

/// Each in both cases, since programs differ in which they read.
fn proxies(args: &Env) -> Env {
    let mut proxies = Env::new();
    for (name, value) in args.iter().filter(|(name, _)| is_proxy(name)) {
        proxies
            .extend([name.to_ascii_uppercase(), name.to_ascii_lowercase()].map(|name| (name, value.clone())));
    }
    proxies
}
