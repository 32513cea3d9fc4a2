//! The tools that read and write files.

use super::excerpt::whole_characters;
use super::{Failure, Server};
use crate::{client::Body, files::Files};
use anyhow::{Context, Result, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use brood_api::FileKind;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use rmcp::handler::server::wrapper::Parameters;
use rmcp::schemars::{self, JsonSchema};
use rmcp::{Json, tool, tool_router};
use serde::{Deserialize, Serialize};
use std::num::NonZeroUsize;

#[derive(Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum Encoding {
    #[default]
    Utf8,
    Base64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Read {
    sandbox_id: String,
    /// Absolute, or relative to the image's working directory.
    path: String,
    /// The byte to start at.
    #[serde(default)]
    offset: u64,
    /// The most bytes to read. By default, and at most, what the server allows in one answer.
    limit: Option<NonZeroUsize>,
    /// Whose rights to read with, as in run_command.
    user: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Write {
    sandbox_id: String,
    /// Absolute, or relative to the image's working directory.
    path: String,
    content: String,
    /// Of content. Use base64 for binary data.
    #[serde(default)]
    encoding: Encoding,
    /// Whose rights to write with, as in run_command.
    user: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Page {
    content: String,
    /// Of content: base64 if these bytes are not text.
    encoding: Encoding,
    /// Of the whole file, in bytes.
    size: u64,
    /// The offset at which to read on. Null at the end of the file.
    next_offset: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
struct Written {
    /// In bytes.
    size: usize,
}

#[tool_router(router = file_tools, vis = "pub(super)")]
impl Server {
    /// Read a file in a sandbox. Text comes as it is, and anything else as base64. A long file comes in parts:
    /// while next_offset is not null, pass it as offset to get the next.
    #[tool(annotations(title = "Read a file", read_only_hint = true, open_world_hint = false))]
    async fn read_file(&self, Parameters(read): Parameters<Read>) -> Result<Json<Page>, Failure> {
        let Read { sandbox_id, path, offset, limit, user } = read;
        self.route(&sandbox_id).await?;
        let files = Files { client: &self.client, id: &sandbox_id, user: user.as_deref() };
        let about = files.stat(&path, true).await?;
        // A pipe or a device may never answer.
        if !matches!(about.kind, FileKind::File) {
            return Err(anyhow!("{path:?} is not a regular file; look at it with run_command").into());
        }
        let most = self.options.max_output;
        let limit = limit.map_or(most, |limit| limit.get().min(most));
        // One byte more tells whether the file goes on. Its size does not, in /proc.
        let bytes = window(files.read(&path).await?, offset, limit + 1).await?;
        let part = if bytes.len() > limit { whole_characters(&bytes[..limit]) } else { &bytes };
        let is_text = |text: &&str| !text.contains('\0') && (!text.is_empty() || bytes.is_empty());
        let (content, encoding, length) = match str::from_utf8(part).ok().filter(is_text) {
            Some(text) => (text.into(), Encoding::Utf8, text.len()),
            None => {
                let length = bytes.len().min(limit).min(most / 4 * 3);
                (BASE64_STANDARD.encode(&bytes[..length]), Encoding::Base64, length)
            }
        };
        let next_offset = (length < bytes.len()).then(|| offset + length as u64);
        Ok(Json(Page { content, encoding, size: about.size, next_offset }))
    }

    /// Create a file in a sandbox, or replace the whole of one. Missing folders are made.
    #[tool(annotations(
        title = "Write a file",
        destructive_hint = true,
        idempotent_hint = true,
        open_world_hint = false
    ))]
    async fn write_file(&self, Parameters(write): Parameters<Write>) -> Result<Json<Written>, Failure> {
        let Write { sandbox_id, path, mut content, encoding, user } = write;
        self.route(&sandbox_id).await?;
        let bytes = match encoding {
            Encoding::Utf8 => content.into_bytes(),
            Encoding::Base64 => {
                // The `base64` command breaks its lines.
                content.retain(|it| !it.is_ascii_whitespace());
                BASE64_STANDARD.decode(content).context("content is not base64")?
            }
        };
        let size = bytes.len();
        let files = Files { client: &self.client, id: &sandbox_id, user: user.as_deref() };
        files.write(&path, None, Body::bytes(bytes.into())).await?;
        Ok(Json(Written { size }))
    }
}

/// The API sends a file from its start, so what is before the window is dropped as it arrives.
async fn window(mut file: Incoming, mut skip: u64, length: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while bytes.len() < length
        && let Some(frame) = file.frame().await
    {
        let chunk = frame.context("the file broke off before its end")?.into_data().unwrap_or_default();
        let skipped = skip.min(chunk.len() as u64);
        skip -= skipped;
        bytes.extend(chunk[usize::try_from(skipped)?..].iter().take(length - bytes.len()));
    }
    Ok(bytes)
}
