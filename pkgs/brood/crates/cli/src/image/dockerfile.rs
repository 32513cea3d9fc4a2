//! Building a template from a Dockerfile and a folder.

use super::{context, credential, stream};
use crate::client::{Body, Client, produced};
use crate::show;
use anyhow::{Context, Result, anyhow, bail, ensure};
use brood_api::name::Name;
use brood_api::{BuildTemplate, Built, Dockerfile, Upload};
use brood_dockerfile::Ignore;
use futures_util::TryStreamExt;
use hyper::Method;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read};
use std::path::Path;

/// Of a Dockerfile or an ignore file.
const MAX_TEXT: usize = 512 << 10;

/// `request.dockerfile` has the options. Its context and credentials are filled in here, and so is its text if that
/// is empty: from `file`, or for `-` from standard input.
pub async fn build_dockerfile(
    client: &Client,
    mut request: BuildTemplate,
    file: &Path,
    context: &Path,
) -> Result<Built> {
    let about = context.metadata().with_context(|| format!("cannot open the context {context:?}"))?;
    ensure!(about.is_dir(), "the context {context:?} is not a folder; a Dockerfile goes after --file");
    let dockerfile = request.dockerfile.get_or_insert_default();
    let mut ignore_files = vec![context.join(".dockerignore")];
    if dockerfile.text.is_empty() && file == "-" {
        dockerfile.text = read(io::stdin()).context("cannot read the Dockerfile from standard input")?;
    } else if dockerfile.text.is_empty() {
        let text = File::open(file).map_err(Into::into).and_then(read);
        dockerfile.text = text.with_context(|| format!("cannot read {file:?}"))?;
        ignore_files.insert(0, file.with_added_extension("dockerignore"));
    }
    let registries = registries(dockerfile)?;
    let ignore = first_ignore(&ignore_files)?;
    dockerfile
        .credentials
        .extend(registries.into_iter().filter_map(|it| Some((it.clone(), credential(&it)?))));
    dockerfile.context = Some(upload(client, context, ignore).await?.image);
    stream::follow(client, &request).await
}

/// Those of the images that it needs. A mistake in the text shows here, before a long upload.
fn registries(Dockerfile { text, args, target, .. }: &Dockerfile) -> Result<BTreeSet<String>> {
    let images = brood_dockerfile::Dockerfile::parse(text)?.images(args, target.as_deref())?;
    let registry = |(line, image): (usize, String)| match image.parse::<Name>() {
        Ok(name) => Ok(name.registry),
        Err(message) => Err(brood_dockerfile::Error { line: Some(line), message }.into()),
    };
    images.into_iter().map(registry).collect()
}

fn first_ignore(paths: &[impl AsRef<Path>]) -> Result<Ignore> {
    for path in paths.iter().map(AsRef::as_ref) {
        let text = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            opened => opened.map_err(Into::into).and_then(read),
        };
        let ignore = text.and_then(|text| Ignore::parse(&text).map_err(anyhow::Error::msg));
        return ignore.with_context(|| format!("cannot read {path:?}"));
    }
    Ok(Ignore::default())
}

fn read(source: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    source.take(MAX_TEXT as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_TEXT, "it is over the limit of {} KiB", MAX_TEXT >> 10);
    // Windows PowerShell's `>` writes UTF-16.
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") || bytes.contains(&0) {
        bail!("it is UTF-16, or not text; save it as UTF-8");
    }
    String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n').count();
        anyhow!("line {line} is not UTF-8; save it as UTF-8")
    })
}

async fn upload(client: &Client, folder: &Path, ignore: Ignore) -> Result<Upload> {
    let mut progress = show::BuildProgress::default();
    let sent = progress.upload();
    let root = folder.to_owned();
    let archive = produced(move |out| {
        context::pack(&root, &ignore, BufWriter::with_capacity(256 << 10, out))
            .map_err(|error| io::Error::other(format!("{error:#}")))
    });
    let body = Body::streamed(archive.inspect_ok(move |chunk| sent.inc(chunk.len() as u64)));
    client.exchange(Method::POST, "/v1/uploads", body).await.context("cannot upload the context")
}

#[test]
fn text_that_is_not_utf_8_or_too_long_is_refused_with_its_cause() {
    let error = |bytes: &[u8]| read(bytes).unwrap_err().to_string();
    assert!(error(b"\xff\xfeF\0").contains("UTF-16") && error(b"F\0R\0").contains("UTF-16"));
    assert!(error(b"FROM a\r\n# caf\xe9\r\n").starts_with("line 2 is not UTF-8"));
    assert!(read(io::repeat(b'#')).unwrap_err().to_string().contains("512 KiB"));
}
