//! From a service to the request that starts it.

use super::instance::{HASH, Instance, Settings, UNNAMED};
use super::unnamed;
use crate::arguments::values;
use crate::client::Client;
use crate::image;
use anyhow::{Context, Result, anyhow};
use brood_api::limits;
use brood_api::{
    BuildTemplate, Command, CreateSandbox, Dockerfile, Limits, Mount, PrivateNetwork, Run, Template,
    TerminalSize,
};
use brood_compose::{Project, Service};
use sha2::{Digest, Sha256};

pub struct Plan {
    pub run: Run,
    pub settings: Settings,
    /// They are among the request's volumes too.
    pub unnamed: Vec<Mount>,
}

impl Plan {
    /// Pulls or builds its template.
    pub async fn new(client: &Client, project: &Project, name: &str) -> Result<Self> {
        let service = &project.services[name];
        let Template { name: template, id, notes, .. } = template(client, service).await?;
        let is_ours = |name: &String| project.volumes.values().all(|it| it.name != *name || !it.external);
        let signal = service.stop_signal.as_deref().or(notes.stop_signal.as_deref());
        let settings = Settings {
            user: service.user.clone(),
            workdir: service.working_dir.clone(),
            healthcheck: service.healthcheck.over(notes.healthcheck),
            stop_signal: stop_signal(signal.unwrap_or("TERM"))?,
            grace_ms: service.stop_grace_period_ms,
            depends_on: service.depends_on.keys().cloned().collect(),
            volumes: service.volumes.iter().map(|it| it.volume.clone()).filter(is_ours).collect(),
        };
        let mut run = Run {
            sandbox: CreateSandbox {
                template,
                env: service.environment.clone(),
                metadata: settings.metadata(&project.name, name)?,
                limits: Limits { cpus: service.cpus, ..Limits::default() },
                private_network: Some(PrivateNetwork {
                    name: project.name.clone(),
                    aliases: service.aliases.clone(),
                }),
                ports: service.ports.clone(),
                volumes: service.volumes.clone(),
                ..CreateSandbox::default()
            },
            command: Command {
                argv: service.command.clone(),
                user: settings.user.clone(),
                workdir: settings.workdir.clone(),
                tty: service.tty.then_some(TerminalSize { rows: 24, columns: 80 }),
                // Nothing is ever typed, but a shell on a terminal has to wait for it.
                stdin: service.stdin_open || service.tty,
                ..Command::default()
            },
            entrypoint: service.entrypoint.clone(),
            keep: true,
            background: true,
        };
        let hash = Sha256::digest(serde_json::to_vec(&(&run, id))?);
        run.sandbox.metadata.insert(HASH.into(), format!("{hash:x}"));

        let paths = service.unnamed_volumes.iter().chain(&notes.volumes);
        let unnamed = unnamed::mounts(&project.name, name, paths, &service.volumes);
        let paths = Vec::from_iter(unnamed.iter().map(|mount| &mount.path));
        run.sandbox.metadata.insert(UNNAMED.into(), serde_json::to_string(&paths)?);
        run.sandbox.volumes.extend(unnamed.clone());
        limits::mounts(&run.sandbox.volumes)
            .map_err(|why| anyhow!("with its unnamed volumes and its image's: {why}"))?;
        limits::metadata(&run.sandbox.metadata)
            .map_err(|why| anyhow!("its healthcheck or depends_on is too long to keep: {why}"))?;
        Ok(Self { run, settings, unnamed })
    }

    /// A service is not replaced only because an earlier release started it, with no unnamed volumes.
    pub fn describes(&self, instance: &Instance) -> bool {
        let wanted = &self.run.sandbox.metadata;
        instance.sandbox.metadata.get(HASH) == wanted.get(HASH)
            && instance.unnamed_paths().is_none_or(|paths| Some(paths) == wanted.get(UNNAMED))
    }
}

async fn template(client: &Client, service: &Service) -> Result<Template> {
    let mut request = BuildTemplate {
        pull: service.pull,
        kernel: service.kernel.clone(),
        vcpus: Some(service.vcpus),
        memory_mib: Some(service.memory_mib),
        disk_mib: Some(service.disk_mib),
        ..BuildTemplate::default()
    };
    let Some(build) = &service.build else {
        request.image = service.image.clone().context("it has no image")?;
        return Ok(image::build(client, request).await?.template);
    };
    request.dockerfile = Some(Dockerfile {
        text: build.dockerfile_inline.clone().unwrap_or_default(),
        args: build.args.clone(),
        target: build.target.clone(),
        no_cache: build.no_cache,
        vcpus: Some(service.vcpus),
        memory_mib: Some(service.memory_mib.max(Dockerfile::MEMORY_MIB)),
        disk_mib: Some(service.disk_mib.max(Dockerfile::DISK_MIB)),
        ..Dockerfile::default()
    });
    Ok(image::build_dockerfile(client, request, &build.dockerfile, &build.context).await?.template)
}

/// Images that run systemd ask for `SIGRTMIN+3`, which counts from glibc's 34.
pub fn stop_signal(text: &str) -> Result<i32> {
    let offset = text.trim_start_matches("SIG").strip_prefix("RTMIN+").and_then(|it| it.parse::<u8>().ok());
    let number = offset.map(|offset| (34 + u32::from(offset)).to_string());
    values::signal(number.as_deref().unwrap_or(text))
        .map_err(|why| anyhow!("the stop signal is {text:?}: {why}"))
}

#[test]
fn a_stop_signal_may_be_a_real_time_one() {
    assert_eq!(["SIGQUIT", "2", "SIGRTMIN+3"].map(|text| stop_signal(text).unwrap()), [3, 2, 37]);
    assert!(stop_signal("RTMIN+31").is_err());
}
