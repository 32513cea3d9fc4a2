//! `brood code`: a cell for the code interpreter.

use crate::arguments::CodeOptions;
use crate::client::{Body, CellOutput, Client, sandbox_route};
use crate::show;
use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use brood_api::{Cell, CellEnd, CellResult, CreateSandbox, MAX_REQUEST, RunCell};
use http_body_util::BodyExt;
use hyper::Method;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

const RAISED: u8 = 1;
const TIMED_OUT: u8 = 124;
/// The sandbox decides how many images there are, and must not fill the disk with them.
const MAX_IMAGES: u32 = 1000;
const MAX_IMAGE_BYTES: usize = 1 << 30;

pub async fn run(client: &Client, options: CodeOptions) -> Result<u8> {
    let (path, request) = request(&options)?;
    if options.json {
        let answer = client.send(Method::POST, &path, "application/json", request).await?;
        let outcome = answer.collect().await?.to_bytes();
        show::print_json(&[&outcome[..], b"\n"].concat())?;
        // An outcome has the fields of an end among its own.
        return Ok(status(&serde_json::from_slice(&outcome)?));
    }
    let mut images = options.images.map(Images::new).transpose()?;
    let print = |output: CellOutput| match output {
        CellOutput::Stdout(text) => show::guest_text(io::stdout(), text),
        CellOutput::Stderr(text) => show::guest_text(io::stderr(), text),
        CellOutput::Result(result) => print_result(&result, images.as_mut()),
    };
    let end = client.run_cell(&path, request, print).await?;
    print_end(&end)?;
    Ok(status(&end))
}

fn request(options: &CodeOptions) -> Result<(String, Body)> {
    let code = match &options.code {
        Some(code) => code.clone(),
        None => read_code()?,
    };
    let cell = Cell {
        code,
        language: options.language.clone(),
        context: options.context.clone(),
        restart: options.restart,
        env: options.env.resolve()?,
        timeout_ms: options.timeout,
    };
    if let Some(id) = &options.sandbox {
        return Ok((sandbox_route(id) + "/code", Body::json(&cell)?));
    }
    let sandbox = CreateSandbox {
        template: options.template.clone(),
        network: options.network.clone().policy(),
        ..Default::default()
    };
    Ok(("/v1/code".into(), Body::json(&RunCell { sandbox, cell })?))
}

fn read_code() -> Result<String> {
    let mut bytes = Vec::new();
    io::stdin().take(MAX_REQUEST as u64 + 1).read_to_end(&mut bytes).context("cannot read the code")?;
    ensure!(bytes.len() <= MAX_REQUEST, "the code is over the limit of {MAX_REQUEST} bytes");
    let text = String::from_utf8(bytes).context("the code is not UTF-8; save it in that encoding")?;
    // Editors on Windows add a byte order mark and CRs. Bash would take each CR for part of a command.
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

fn print_result(result: &CellResult, images: Option<&mut Images>) -> Result<()> {
    let image = match (&result.png, &result.jpeg) {
        (Some(png), _) => Some(("png", png)),
        (None, Some(jpeg)) => Some(("jpeg", jpeg)),
        (None, None) => None,
    };
    match (image, images) {
        (Some((extension, image)), Some(images)) => {
            let path = images.save(extension, image)?;
            return show::print_line(&path.display().to_string());
        }
        (Some(_), None) => show::notice("the cell made an image; --images DIR saves it"),
        (None, _) => {}
    }
    match &result.text {
        Some(text) => show::guest_text(io::stdout(), format!("{text}\n").as_bytes()),
        None => Ok(()),
    }
}

fn print_end(end: &CellEnd) -> Result<()> {
    if let Some(error) = &end.error {
        let text = match error.traceback.trim() {
            "" => format!("{}: {}\n", error.name, error.value),
            traceback => format!("{traceback}\n"),
        };
        show::guest_text(io::stderr(), text.as_bytes())?;
    }
    if end.timed_out {
        show::notice("the cell timed out, and was interrupted");
    }
    Ok(())
}

fn status(end: &CellEnd) -> u8 {
    match end {
        CellEnd { timed_out: true, .. } => TIMED_OUT,
        CellEnd { error: Some(_), .. } => RAISED,
        _ => 0,
    }
}

struct Images {
    folder: PathBuf,
    last_number: u64,
    count: u32,
    bytes: usize,
}

impl Images {
    fn new(folder: PathBuf) -> Result<Self> {
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(Self { folder, last_number: 0, count: 0, bytes: 0 })
    }

    /// Takes the first number that is free, so no file is overwritten.
    fn save(&mut self, extension: &str, base64: &str) -> Result<PathBuf> {
        let image = BASE64_STANDARD.decode(base64.trim()).context("an image of the cell is not base64")?;
        self.count += 1;
        self.bytes += image.len();
        ensure!(
            self.count <= MAX_IMAGES && self.bytes <= MAX_IMAGE_BYTES,
            "the cell's images are over the limit of {MAX_IMAGES} files or {} MiB",
            MAX_IMAGE_BYTES >> 20
        );
        loop {
            self.last_number += 1;
            let path = self.folder.join(format!("{}.{extension}", self.last_number));
            match write_new(&path, &image) {
                Ok(()) => return Ok(path),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => return Err(error).with_context(|| format!("cannot write {}", path.display())),
            }
        }
    }
}

fn write_new(path: &Path, content: &[u8]) -> io::Result<()> {
    File::create_new(path)?.write_all(content)
}

#[test]
fn an_image_never_replaces_a_file() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("1.png"), "mine").unwrap();
    let saved = Images::new(folder.path().into()).unwrap().save("png", "aGk=\n").unwrap();
    assert_eq!(saved, folder.path().join("2.png"));
    assert_eq!(std::fs::read(saved).unwrap(), b"hi");
    assert_eq!(std::fs::read(folder.path().join("1.png")).unwrap(), b"mine");
}
