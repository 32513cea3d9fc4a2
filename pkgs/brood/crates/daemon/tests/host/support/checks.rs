//! The check after each test: every worker, file and promise of memory belongs to something that the API lists.

use super::host::Host;
use super::waiting::{eventually, expect_eq, until};
use brood_api::{Sandbox, SandboxState, Template, Unclaimed};
use brood_wire::zygote::Shape;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

type Names = BTreeSet<String>;

impl Host {
    #[track_caller]
    pub fn check_nothing_is_left_over(&self) {
        eventually(|| {
            let sandboxes: Vec<Sandbox> = self.get("/v1/sandboxes");
            let templates: Vec<Template> = self.get("/v1/templates");
            self.check_workers(&sandboxes, &templates)?;
            self.check_caches(&templates)?;
            self.check_checkpoints(&sandboxes)?;
            self.check_users_data(&sandboxes, &templates)
        });
    }

    /// A cached step holds the root disk that it was made over, which no template may need.
    pub(super) fn empty_the_step_cache(&self) {
        let is_empty = || self.names_in("state/steps").is_empty();
        until(|| {
            if !is_empty() {
                self.send("POST /v1/gc", json!({})).succeeds();
            }
            is_empty()
        });
    }

    pub(super) fn remove_all_sandboxes(&self) {
        for id in self.list() {
            self.remove(&id).succeeds();
        }
    }

    fn check_workers(&self, sandboxes: &[Sandbox], templates: &[Template]) -> Result<(), String> {
        let host = self.describe();
        let running: Vec<_> =
            sandboxes.iter().filter(|sandbox| sandbox.state == SandboxState::Running).collect();
        let pools = self.pools();
        let to_members: u64 =
            pools.iter().map(|pool| member_mib(&pool.template, templates) * pool.members.len() as u64).sum();
        let members: Vec<_> = pools.into_iter().flat_map(|pool| pool.members).collect();
        let shapes =
            running.iter().map(|sandbox| Shape { vcpus: sandbox.vcpus, memory_mib: sandbox.memory_mib });
        let promised = shapes.map(Shape::host_memory_mib).sum::<u64>() + to_members;
        expect_eq("admitted sandboxes", &host.capacity.sandboxes, &(running.len() as u64))?;
        expect_eq("promised memory", &host.capacity.memory_promised_mib, &promised)?;

        let mut workers = BTreeMap::new();
        workers.extend(
            members.into_iter().chain(host.blank_workers).map(|member| (member.id, member.worker_pid)),
        );
        workers.extend(running.iter().map(|sandbox| (sandbox.id.clone(), sandbox.worker_pid.unwrap())));
        expect_eq("workers", &self.machine.workers(), &workers)?;

        let pins = self.names_in("state/pins");
        let is_stray = |pin: &&String| !workers.contains_key(pin.split('.').next().unwrap());
        expect_eq(
            "pins of no worker",
            &Vec::from_iter(pins.iter().filter(is_stray)),
            &Vec::<&String>::new(),
        )?;

        let mut files: Names =
            workers.keys().flat_map(|id| [format!("{id}.sock"), format!("{id}.end")]).collect();
        files.extend(running.iter().map(|sandbox| format!("{}.lease", sandbox.id)));
        expect_eq("workers' files", &self.names_in("workers"), &files)
    }

    fn check_caches(&self, templates: &[Template]) -> Result<(), String> {
        let mut snapshots = Names::new();
        for template in templates.iter().filter(|template| !template.saved) {
            snapshots.extend(template.snapshot.then(|| template.id.clone()));
            snapshots.extend(template.sizes.iter().filter(|size| size.snapshot).map(|size| size.id.clone()));
        }
        expect_eq("snapshots", &self.names_in("state/snapshots"), &snapshots)?;
        let disks: Names = templates.iter().map(|template| format!("{}.ext4", template.disk_mib)).collect();
        expect_eq("empty disks", &self.names_in("state/disks"), &disks)?;
        expect_eq("scratch files", &self.names_in("state/tmp"), &Names::new())
    }

    fn check_checkpoints(&self, sandboxes: &[Sandbox]) -> Result<(), String> {
        for id in self.names_in("state/checkpoints") {
            if !sandboxes.iter().any(|sandbox| sandbox.id == id) {
                return Err(format!("{id} has left checkpoints"));
            }
            let listed = Names::from_iter(self.checkpoint_ids(&id));
            expect_eq("checkpoints", &self.names_in(&format!("state/checkpoints/{id}")), &listed)?;
        }
        Ok(())
    }

    /// `kept/` has each paused sandbox, each last pause and each template that is not declared. The store has just the
    /// files that those need.
    fn check_users_data(&self, sandboxes: &[Sandbox], templates: &[Template]) -> Result<(), String> {
        expect_eq("unclaimed things", &self.get::<Vec<Unclaimed>>("/v1/unclaimed").len(), &0)?;
        let entries = self.names_in("state/kept");
        let read_entries =
            |file| self.read_all(entries.iter().map(|entry| format!("state/kept/{entry}/{file}")));
        let kept_sandboxes = read_entries("sandbox.json");
        let kept_templates = read_entries("template.json");

        let kept_ids = strings_at("/sandbox/id", &kept_sandboxes);
        let kept_names = strings_at("/name", &kept_templates);
        expect_eq("entries", &entries.len(), &(kept_ids.len() + kept_names.len()))?;
        let expected_ids = sandboxes
            .iter()
            .filter(|sandbox| sandbox.state == SandboxState::Paused || kept_ids.contains(&sandbox.id))
            .map(|sandbox| sandbox.id.clone());
        expect_eq("kept sandboxes", &kept_ids, &expected_ids.collect::<Names>())?;
        let undeclared =
            templates.iter().filter(|template| !template.declared).map(|template| template.name.clone());
        expect_eq("kept templates", &kept_names, &undeclared.collect::<Names>())?;

        let saved = &strings_at("/saved", &kept_sandboxes) | &strings_at("/spec/saved", &kept_templates);
        expect_eq("saved guests", &self.names_in("state/saved"), &saved)?;

        let lease_files = self.names_in("workers").into_iter().filter(|name| name.ends_with(".lease"));
        let mut roots =
            strings_at("/image_id", &self.read_all(lease_files.map(|name| format!("workers/{name}"))));
        roots.extend(strings_at("/image_id", &kept_sandboxes));
        roots.extend(strings_at("/spec/image_id", &kept_templates));
        let declared = templates.iter().filter(|template| template.declared);
        roots.extend(declared.map(|template| template.image_id.replace("sha256:", "")));
        let root_disks: Names = roots.iter().map(|root| format!("{root}.erofs")).collect();
        expect_eq("root disks", &self.names_in("state/images"), &root_disks)
    }

    /// Reads those of the JSON files that exist.
    fn read_all(&self, names: impl Iterator<Item = String>) -> Vec<Value> {
        names.filter_map(|name| serde_json::from_slice(&std::fs::read(self.path(&name)).ok()?).ok()).collect()
    }
}

fn member_mib(name: &str, templates: &[Template]) -> u64 {
    let runs_own_programs = |it: &Template| it.saved || it.startup.is_some() || !it.rehearse.is_empty();
    if templates.iter().any(|it| it.name == name && runs_own_programs(it)) { 40 } else { 8 }
}

fn strings_at(pointer: &str, records: &[Value]) -> Names {
    records.iter().filter_map(|record| Some(record.pointer(pointer)?.as_str()?.into())).collect()
}
