//! Starting each service as soon as those that it depends on allow.

use super::instance::{Instance, State};
use super::plan::Plan;
use super::{health, logs};
use crate::client::{Body, Client, idempotency_key};
use crate::show;
use anyhow::{Result, anyhow, bail};
use brood_api::{ExitReason, Started};
use brood_compose::{Condition, Dependency, Project};
use futures_util::future::{FutureExt, LocalBoxFuture, Shared, try_join_all};
use hyper::Method;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::RwLock;

const QUOTED_LINES: usize = 20;
/// Between looks at a command that is being started.
const PAUSE: Duration = Duration::from_millis(20);

/// It happens once however many wait for it, and only if somebody does.
type Stage<'a> = Shared<LocalBoxFuture<'a, Result<Instance, Rc<Failure>>>>;

struct Stages<'a> {
    started: Stage<'a>,
    healthy: Stage<'a>,
    completed: Stage<'a>,
}

struct Failure {
    message: String,
    /// Whose log may say more.
    instance: Option<Instance>,
}

#[derive(Clone, Copy)]
pub enum Goal {
    Started,
    /// Completed if another service waits for that, and otherwise healthy or, with no check, not failed.
    Ready,
}

pub struct Starter<'a> {
    client: &'a Client,
    project: &'a Project,
    stages: BTreeMap<&'a str, Stages<'a>>,
    /// Each request for a sandbox holds it for reading.
    requests: Arc<RwLock<()>>,
}

impl<'a> Starter<'a> {
    pub fn new(
        client: &'a Client,
        project: &'a Project,
        plans: &'a BTreeMap<&str, Plan>,
        mut kept: BTreeMap<String, Instance>,
    ) -> Self {
        let mut starter = Self { client, project, stages: BTreeMap::new(), requests: Arc::default() };
        for name in &project.order {
            let needs: Vec<_> = project.services[name].depends_on.iter().map(|it| starter.need(it)).collect();
            let kept = kept.remove(name);
            let requests = starter.requests.clone();
            let started = async move {
                try_join_all(needs).await?;
                if let Some(instance) = kept {
                    show::notice(&format!("{name} is up to date"));
                    return Ok(instance);
                }
                let created = create(client, &plans[&**name], requests).await;
                let instance = created.map_err(|error| failure(name, error, None))?;
                then(instance, "has started", async |it| confirm(client, it).await).await
            };
            let started = started.boxed_local().shared();
            let first = started.clone();
            let second = started.clone();
            let healthy = async move {
                then(first.await?, "is healthy", async |it| health::wait(client, it).await).await
            };
            let completed = async move {
                then(second.await?, "has completed", async |it| complete(client, it).await).await
            };
            let healthy = healthy.boxed_local().shared();
            let completed = completed.boxed_local().shared();
            starter.stages.insert(name, Stages { started, healthy, completed });
        }
        starter
    }

    fn need(
        &self,
        (name, dependency): (&String, &Dependency),
    ) -> LocalBoxFuture<'a, Result<(), Rc<Failure>>> {
        let stages = &self.stages[&**name];
        let required = dependency.required;
        let stage = match dependency.condition {
            Condition::ServiceStarted => &stages.started,
            Condition::ServiceHealthy => &stages.healthy,
            Condition::ServiceCompletedSuccessfully => &stages.completed,
        };
        let judge = move |outcome: Result<Instance, Rc<Failure>>| match outcome {
            Err(failure) if !required => {
                show::notice(&format!("{}; going on, since it is not required", failure.message));
                Ok(())
            }
            outcome => outcome.map(drop),
        };
        stage.clone().map(judge).boxed_local()
    }

    pub async fn reach(&self, name: &str, goal: Goal) -> Result<Instance> {
        let failure = match self.pursue(name, goal).await {
            Ok(instance) => return Ok(instance),
            Err(failure) => failure,
        };
        self.settle().await;
        if let Some(instance) = &failure.instance {
            let mut lines = Vec::new();
            let keep = |line: &[u8]| {
                lines.push(format!("{} | {}", instance.service, String::from_utf8_lossy(line)));
                Ok(())
            };
            // The failure matters more than what may keep its log from us.
            _ = logs::read(self.client, instance, false, Some(QUOTED_LINES), keep).await;
            lines.iter().for_each(|line| show::notice(line));
        }
        bail!("{}", failure.message)
    }

    async fn pursue(&self, name: &str, goal: Goal) -> Result<Instance, Rc<Failure>> {
        let stages = &self.stages[name];
        let instance = stages.started.clone().await?;
        let mut waits = self.project.services.values().filter_map(|service| service.depends_on.get(name));
        match goal {
            Goal::Started => Ok(instance),
            Goal::Ready if waits.any(|it| it.condition == Condition::ServiceCompletedSuccessfully) => {
                stages.completed.clone().await
            }
            Goal::Ready if instance.settings.healthcheck.is_some() => stages.healthy.clone().await,
            Goal::Ready => {
                let error = match instance.state(self.client).await {
                    Ok(State::Running(_)) => return Ok(instance),
                    Ok(State::Exited(_, exit)) if exit.code == 0 => return Ok(instance),
                    Ok(state) => anyhow!("it {state}"),
                    Err(error) => error,
                };
                Err(failure(name, error, Some(&instance)))
            }
        }
    }

    /// Waits for the sandboxes that have been asked for, so that a `down` finds them all.
    pub async fn settle(&self) {
        drop(self.requests.write().await);
    }
}

fn failure(name: &str, error: anyhow::Error, instance: Option<&Instance>) -> Rc<Failure> {
    Failure { message: format!("the service {name} failed: {error:#}"), instance: instance.cloned() }.into()
}

async fn then(
    instance: Instance,
    success: &str,
    step: impl AsyncFnOnce(&Instance) -> Result<()>,
) -> Result<Instance, Rc<Failure>> {
    step(&instance).await.map_err(|error| failure(&instance.service, error, Some(&instance)))?;
    show::notice(&format!("{} {success}", instance.service));
    Ok(instance)
}

/// The request is a task of its own, which ends even if nobody waits for this any more.
async fn create(client: &Client, plan: &Plan, requests: Arc<RwLock<()>>) -> Result<Instance> {
    let client = client.clone();
    let run = plan.run.clone();
    let key = idempotency_key(None)?;
    let request = tokio::spawn(async move {
        let _asking = requests.read().await;
        client.insist(Method::POST, "/v1/run", || Body::keyed(&run, &key)).await
    });
    let Started { sandbox, .. } = request.await??;
    show::warning(&sandbox);
    Instance::new(sandbox)
}

/// That the program could be run. What it does then is its own affair.
async fn confirm(client: &Client, instance: &Instance) -> Result<()> {
    loop {
        match instance.state(client).await? {
            State::Running(command) if command.pid.is_none() => tokio::time::sleep(PAUSE).await,
            State::Running(_) => return Ok(()),
            State::Exited(_, exit) if exit.reason != ExitReason::NotStarted => return Ok(()),
            state => bail!("it {state}"),
        }
    }
}

async fn complete(client: &Client, instance: &Instance) -> Result<()> {
    match instance.end(client).await? {
        State::Exited(_, exit) if exit.code == 0 => Ok(()),
        state => bail!("it {state}"),
    }
}
