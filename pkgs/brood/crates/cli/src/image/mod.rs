//! Building a template from an image in a registry or on this machine, or from a Dockerfile.

mod context;
mod dockerfile;
mod stream;

pub use dockerfile::build_dockerfile;

use crate::client::{Body, Client, code_of, produced};
use crate::show;
use anyhow::{Context, Result};
use brood_api::reference::{Location, Reference};
use brood_api::{BuildTemplate, Built, Credential, ErrorCode, Upload};
use hyper::Method;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

pub async fn build(client: &Client, mut request: BuildTemplate) -> Result<Built> {
    match request.image.parse() {
        Ok(Location::Path(reference)) => return build_from_path(client, request, reference).await,
        // An upload's id reads as a tag.
        Ok(Location::Registry(name)) if !request.image.starts_with("upload:") => {
            request.credential = credential(&name.registry)
        }
        _ => {}
    }
    stream::follow(client, &request).await
}

/// A failure is only a warning, since most images need none.
fn credential(registry: &str) -> Option<Credential> {
    let folder = std::env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let folder = folder.or_else(|| Some(std::env::home_dir()?.join(".docker")))?;
    brood_config::docker::credential(&folder.join("config.json"), registry).unwrap_or_else(|error| {
        show::notice(&format!("{error:#}; going on without it"));
        None
    })
}

/// A local daemon reads the image itself if it can, which costs nothing when it has it already. It runs
/// as its own user in a sandbox, so often it cannot, and then the image is sent to it.
async fn build_from_path(client: &Client, mut request: BuildTemplate, reference: Reference) -> Result<Built> {
    let given = request.image.clone();
    let path = reference.path.clone();
    let about = path.metadata().with_context(|| format!("cannot open the image {path:?}"))?;
    // A pipe is ours alone, and a reference cannot spell every path.
    let absolute =
        fs::canonicalize(&path).ok().filter(|_| !client.is_remote() && (about.is_dir() || about.is_file()));
    if let Some(path) = absolute.filter(|path| path.to_str().is_some_and(|text| !text.contains(':'))) {
        request.image = Reference { path, ..reference.clone() }.to_string();
        let built = stream::follow(client, &request).await;
        if !matches!(
            built.as_ref().err().and_then(code_of),
            Some(ErrorCode::ImageUnreadable | ErrorCode::Forbidden)
        ) {
            return built;
        }
    }
    let body = Body::streamed(produced(move |out| {
        let mut out = BufWriter::with_capacity(256 << 10, out);
        let sent = if path.is_dir() { pack_layout(&path, &mut out) } else { copy_file(&path, &mut out) };
        sent.and_then(|()| out.flush())
    }));
    let upload: Upload = (client.exchange(Method::POST, "/v1/uploads", body).await)
        .with_context(|| format!("cannot upload {given}"))?;
    request.image = upload.image + &reference.tag.map(|tag| format!(":{tag}")).unwrap_or_default();
    stream::follow(client, &request).await
}

fn copy_file(path: &Path, out: &mut impl Write) -> io::Result<()> {
    io::copy(&mut File::open(path)?, out).map(drop)
}

/// Only the parts of an OCI layout, whatever else the folder holds.
fn pack_layout(folder: &Path, out: impl Write) -> io::Result<()> {
    let mut tar = tar::Builder::new(out);
    tar.sparse(false);
    let mut add = |name: &Path| {
        let added = tar.append_path_with_name(folder.join(name), name);
        added.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", name.display())))
    };
    add(Path::new("index.json"))?;
    for blob in fs::read_dir(folder.join("blobs/sha256"))? {
        add(&Path::new("blobs/sha256").join(blob?.file_name()))?;
    }
    tar.finish()
}
