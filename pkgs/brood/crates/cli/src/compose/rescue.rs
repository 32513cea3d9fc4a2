//! Moving files into unnamed volumes, from a sandbox that an earlier release started with those files on its own disk.
//!
//! The service's image may have no `tar`, and the file routes do not keep owners, which a database insists on. `ADD`
//! keeps them, and so does a new volume when it takes the files of the folder that it covers. So the files go through a
//! template that holds nothing else.

use super::instance::{self, Instance};
use super::unnamed;
use crate::client::{Body, Client, code_of, sandbox_route, segment};
use crate::files::Files;
use crate::{image, sandboxes, show};
use anyhow::{Context, Result, anyhow, ensure};
use brood_api::{
    BuildTemplate, CreateSandbox, Dockerfile, ErrorCode, FileKind, Mount, ResumeSandbox, Sandbox, Template,
};
use brood_compose::Service;
use brood_wire::task::ARCHIVE_ROOT;
use http_body_util::BodyExt;
use hyper::Method;
use std::fs::File;
use std::io::Write;
use std::path::Path;

/// For the sandbox that fills the volumes, in case we do not live to remove it.
const TIMEOUT_MS: u64 = 10 * 60 * 1000;

/// The unnamed volumes whose files are on the sandbox's own disk. `in_file` is what the Compose file says of the
/// service. A paused sandbox that may have any is resumed, to be read.
pub async fn stranded(client: &Client, instance: &Instance, in_file: Option<&Service>) -> Result<Vec<Mount>> {
    let Instance { service, sandbox, .. } = instance;
    if instance.unnamed_paths().is_some() || !sandbox.state.is_alive() {
        return Ok(Vec::new());
    }
    let unknown = |why: &str| {
        anyhow!(
            "an earlier release kept its unnamed volumes on its own disk, and {why}, so their paths are unknown; \
            `brood rm {}` deletes it with all of its files",
            sandbox.id
        )
    };
    let Some(Service { unnamed_volumes: paths, .. }) = in_file else {
        return Err(unknown("no Compose file that loads has it (after -p, name the file with -f)"));
    };
    let of_image = match client.get::<Template>(&template_route(&sandbox.template)).await {
        Err(error) if code_of(&error) == Some(ErrorCode::NotFound) => {
            return Err(unknown("its template is gone"));
        }
        template => template?.notes.volumes,
    };
    let mounts =
        unnamed::mounts(instance.project(), service, paths.iter().chain(&of_image), &sandbox.volumes);
    if !mounts.is_empty() && instance.is_paused() {
        // After a crash its memory may not fit its named volumes any more, and only its files are wanted.
        let request = ResumeSandbox { boot: sandbox.interrupted, ..ResumeSandbox::default() };
        sandboxes::resume(client, &sandbox.id, &request).await?;
    }
    Ok(mounts)
}

/// The service's command must have ended. After a failure the sandbox still has the files, and the volumes do not exist.
pub async fn rescue(client: &Client, instance: &Instance, stranded: Vec<Mount>) -> Result<()> {
    let files = Files { client, id: &instance.sandbox.id, user: Some("0") };
    // Not in /tmp, which is often memory.
    let context = tempfile::tempdir_in("/var/tmp").or_else(|_| tempfile::tempdir())?;
    let mut dockerfile = String::from("FROM scratch\n");
    let mut mounts = Vec::new();
    for (index, mount) in stranded.into_iter().enumerate() {
        match files.stat(&mount.path, true).await {
            Ok(about) if about.kind == FileKind::Directory => {}
            Err(error) if code_of(&error) != Some(ErrorCode::NotFound) => return Err(error),
            _ => continue,
        }
        ensure!(
            !unnamed::exists(client, &mount).await?,
            "the volume {} has other files for {}; `brood volume rm` it to keep the sandbox's",
            mount.volume,
            mount.path
        );
        show::notice(&format!("moving {} of {} into a volume", mount.path, instance.service));
        let archive = format!("{index}.tar");
        download(&files, &mount.path, &context.path().join(&archive)).await?;
        dockerfile += &format!("ADD {archive} /{index}/\n");
        mounts.push(Mount { path: format!("/{index}/{ARCHIVE_ROOT}"), ..mount });
    }
    if mounts.is_empty() {
        return Ok(());
    }
    let template = build(client, &instance.sandbox, dockerfile, context.path()).await?;
    let filled = fill(client, &template, &mounts, instance.sandbox.disk_mib).await;
    if filled.is_err() {
        for mount in &mounts {
            // The first failure says more, and the next try names a volume that is left.
            _ = unnamed::remove(client, mount).await;
        }
    }
    // The files are safe either way, and one that is left shows in `brood template ls`.
    _ = client.delete(&template_route(&template), true).await;
    filled
}

async fn download(files: &Files<'_>, folder: &str, to: &Path) -> Result<()> {
    // The slash follows a link, as a mount does.
    let mut body = files.pack(&format!("{folder}/")).await?;
    let mut file = File::create_new(to)?;
    while let Some(frame) = body.frame().await {
        let frame = frame.with_context(|| format!("{folder} broke off before its end"))?;
        file.write_all(&frame.into_data().unwrap_or_default())
            .with_context(|| format!("cannot write {to:?}"))?;
    }
    Ok(())
}

/// Returns the template's name.
async fn build(client: &Client, source: &Sandbox, text: String, context: &Path) -> Result<String> {
    let disk_mib = Some(source.disk_mib.max(Dockerfile::DISK_MIB));
    let request = BuildTemplate {
        name: Some(private_name(client, source).await?),
        dockerfile: Some(Dockerfile { text, disk_mib, ..Dockerfile::default() }),
        ..BuildTemplate::default()
    };
    Ok(image::build_dockerfile(client, request, Path::new("Dockerfile"), context).await?.template.name)
}

/// Every key can use an admin's template, unless that has an owner. So an admin's gets one that is no key.
async fn private_name(client: &Client, source: &Sandbox) -> Result<String> {
    let name = format!("moving-{}", source.id);
    let is_admin = instance::keys_if_admin(client).await?.is_some();
    Ok(if is_admin { format!("{name}@{name}") } else { name })
}

async fn fill(client: &Client, template: &str, mounts: &[Mount], disk_mib: u32) -> Result<()> {
    for mount in mounts {
        unnamed::create(client, mount, disk_mib).await?;
    }
    let request = CreateSandbox {
        template: template.into(),
        volumes: mounts.into(),
        timeout_ms: Some(TIMEOUT_MS),
        ..CreateSandbox::default()
    };
    let filler: Sandbox = client.exchange(Method::POST, "/v1/sandboxes", Body::json(&request)?).await?;
    // When a pause returns, the volumes would survive a power cut.
    let written = sandboxes::pause(client, &filler.id, false).await;
    let removed = client.delete(&sandbox_route(&filler.id), true).await;
    written.and(removed)
}

fn template_route(name: &str) -> String {
    format!("/v1/templates/{}", segment(name))
}
