//! Templates that the configuration declares. They are built, changed and removed to match it, in
//! the background. Those made through the API are never touched.

use super::changes::{Author, Templates};
use super::template::Template;
use crate::error::{Context, Error, Result};
use crate::host::settings::{LiveSettings, Settings};
use crate::refuse;
use crate::support::lock;
use brood_api::CreateSandbox;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use tokio::sync::watch;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_mins(10);

pub struct Declared {
    settings: LiveSettings,
    templates: Arc<Templates>,
    /// Each template's last failure. Watchers also hear of each success.
    failures: watch::Sender<BTreeMap<String, Error>>,
    refused_reload: Mutex<Option<String>>,
    /// The last settings whose templates have each been tried.
    applied: Mutex<Weak<Settings>>,
}

impl Declared {
    pub fn new(settings: LiveSettings, templates: Arc<Templates>) -> Self {
        Self {
            settings,
            templates,
            failures: watch::Sender::default(),
            refused_reload: Mutex::default(),
            applied: Mutex::default(),
        }
    }

    pub fn is_applying(&self) -> bool {
        !lock(&self.applied).ptr_eq(&Arc::downgrade(&self.settings.now()))
    }

    pub async fn reconcile_forever(self: Arc<Self>) {
        let mut reloads = self.settings.0.clone();
        let mut retry = FIRST_RETRY;
        loop {
            let settings = reloads.borrow_and_update().clone();
            let mut names: Vec<_> = settings.config.templates.keys().cloned().collect();
            for entry in self.templates.catalog.all() {
                let name = &entry.template.name;
                if entry.declared && !settings.config.templates.contains_key(name) {
                    names.push(name.clone());
                }
            }
            self.failures.send_modify(|failures| failures.retain(|name, _| names.contains(name)));
            let steps = names.into_iter().map(async |name| {
                let outcome = match settings.config.templates.get(&name) {
                    Some(wanted) => self.templates.declare(&name, wanted).await,
                    None => self.templates.remove(&name, Author::Configuration).await,
                };
                self.record(name, outcome);
            });
            futures_util::future::join_all(steps.collect::<Vec<_>>()).await;
            *lock(&self.applied) = Arc::downgrade(&settings);
            drop(settings);

            let failing = !self.failures.borrow().is_empty();
            tokio::select! {
                _ = reloads.changed() => retry = FIRST_RETRY,
                () = tokio::time::sleep(retry), if failing => retry = (retry * 2).min(LAST_RETRY),
            }
        }
    }

    fn record(&self, name: String, outcome: Result<()>) {
        self.failures.send_modify(|failures| match outcome {
            Ok(()) => _ = failures.remove(&name),
            Err(error) => {
                tracing::warn!(template = name, "cannot apply the configuration of {name}: {error}");
                failures.insert(name, error);
            }
        });
    }

    /// Notes the outcome of a reload. `refusal` says why the old configuration is still in force, if it is.
    pub fn note_reload(&self, refusal: Option<String>) {
        if refusal.is_none() {
            self.failures.send_replace(BTreeMap::new());
        }
        *lock(&self.refused_reload) = refusal;
    }

    pub fn failure(&self, name: &str) -> Option<String> {
        self.failures.borrow().get(name).map(|error| error.to_string())
    }

    /// Lists each way in which the host differs from its configuration file, builds in progress aside.
    pub fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        if let Some(why) = &*lock(&self.refused_reload) {
            problems.push(format!("the last reload was refused: {why}"));
        }
        for (name, error) in &*self.failures.borrow() {
            problems.push(format!("the template {name}: {error}"));
        }
        problems
    }

    /// Finds a create's template, and adds its secrets and limits to the request. If the template is declared and has
    /// never been built, this waits for the build.
    pub async fn complete(&self, request: &mut CreateSandbox) -> Result<Arc<Template>> {
        let name = &request.template;
        let mut attempts = self.failures.subscribe();
        loop {
            let settings = self.settings.now();
            match (self.templates.catalog.get(name), settings.config.templates.get(name)) {
                (Ok(entry), wanted) => {
                    if entry.declared
                        && let Some(wanted) = wanted
                    {
                        request.limits = request.limits.or(wanted.limits);
                        let own = std::mem::take(&mut request.env);
                        request.env = settings.secrets[name].clone().into_iter().chain(own).collect();
                    }
                    return Ok(entry.template);
                }
                (Err(unknown), None) => return Err(unknown),
                (Err(_), Some(_)) => {}
            }
            if let Some(error) = attempts.borrow_and_update().get(name).cloned() {
                return Err(error).with_context(|| format!("the declared template {name} cannot be built"));
            }
            if attempts.changed().await.is_err() {
                refuse!(Internal, "the daemon is stopping");
            }
        }
    }
}
