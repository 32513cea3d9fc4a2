//! Downloads and uploads at `/files`. Bytes stream through, with back-pressure in both directions.

use super::messages::transfer::{FileQuery, WrittenFile};
use super::visit::{Visit, from_home};
use super::{disposition, metadata};
use crate::e2b::errors::unsupported;
use crate::http::Answer;
use crate::http::extract::{Query, chunks};
use async_compression::tokio::bufread::GzipDecoder;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use brood_core::{Error, Result, refuse};
use brood_wire::command::CHUNK;
use brood_wire::task::{Metadata, Task};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Poll;
use tokio_util::io::{ReaderStream, StreamReader};

const MAX_FILES: usize = 10_000;
/// This many bytes of a form may have arrived without going into a file.
const MAX_BACKLOG: usize = 4 << 20;
/// Each part of a form is allowed this many bytes for its boundary and head, beside its path.
const PART_BYTES: usize = 512;

pub async fn download(
    visit: Extension<Visit>,
    Query(FileQuery { path }): Query<FileQuery>,
) -> Answer<Response> {
    let path = from_home(&path.unwrap_or_default())?;
    let name = utf8_percent_encode(path.rsplit('/').next().unwrap_or_default(), NON_ALPHANUMERIC).to_string();
    let reading = visit.start(Task::Read(path)).await?;
    // These headers keep a browser from running a file that the guest wrote.
    let headers = [
        (CONTENT_TYPE, "application/octet-stream".into()),
        (X_CONTENT_TYPE_OPTIONS, "nosniff".into()),
        (CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}")),
    ];
    Ok((headers, axum::body::Body::from_stream(reading.into_stream().await?)).into_response())
}

/// The body is one file, or a form whose parts named `file` have their paths as file names.
pub async fn upload(
    visit: Extension<Visit>,
    Query(FileQuery { path }): Query<FileQuery>,
    headers: HeaderMap,
    body: axum::body::Body,
) -> Answer<Response> {
    let metadata = metadata::from_headers(&headers)?;
    let path = path.filter(|path| !path.is_empty());
    let body = decode(&headers, body)?;
    let kind = headers.get(CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let written = match (multer::parse_boundary(kind), path) {
        (Ok(boundary), path) => write_form(&visit, path, &metadata, body, boundary).await?,
        (Err(_), _) if kind.starts_with("multipart/") => refuse!(BadRequest, "the form has no boundary"),
        (Err(_), Some(path)) => vec![write(&visit, &path, &metadata, body).await?],
        (Err(_), None) => refuse!(BadRequest, "the upload has no `path`"),
    };
    Ok(Json(written).into_response())
}

fn decode(headers: &HeaderMap, body: axum::body::Body) -> Result<BoxStream<'static, Result<Bytes>>> {
    match headers.get(CONTENT_ENCODING).map(|coding| coding.as_bytes()) {
        None | Some(b"identity") => Ok(chunks(body).boxed()),
        Some(b"gzip") => {
            let mut decoder =
                GzipDecoder::new(StreamReader::new(chunks(body).map_err(std::io::Error::other)));
            decoder.multiple_members(true);
            let plain = ReaderStream::with_capacity(decoder, CHUNK);
            Ok(plain
                .map_err(|error| Error::bad_request(format!("cannot decompress the upload: {error}")))
                .boxed())
        }
        Some(_) => Err(unsupported("any content encoding but gzip")),
    }
}

/// Bounds what the parser of forms holds in memory.
///
/// The parser reads ahead whenever it is polled, and keeps a part's head however long that is. It also
/// fails if a stream that was pending has ended when it looks again at once, so this one never yields without cause.
#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    /// This counts how often the parser has asked for more in vain since it last gave anything.
    refusals: AtomicUsize,
}

impl Backlog {
    fn limit(
        self: Arc<Self>,
        mut body: BoxStream<'static, Result<Bytes>>,
    ) -> impl Stream<Item = Result<Bytes>> {
        futures_util::stream::poll_fn(move |context| {
            if self.bytes.load(Relaxed) <= MAX_BACKLOG {
                return body.poll_next_unpin(context).map_ok(|chunk| {
                    self.bytes.fetch_add(chunk.len(), Relaxed);
                    chunk
                });
            }
            if self.refusals.fetch_add(1, Relaxed) > 16 {
                return Poll::Ready(Some(Err(Error::internal(format!(
                    "it has over {MAX_BACKLOG} bytes outside its files"
                )))));
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
    }

    fn take(&self, count: usize) {
        self.bytes.store(self.bytes.load(Relaxed).saturating_sub(count), Relaxed);
        self.refusals.store(0, Relaxed);
    }
}

async fn write_form(
    visit: &Visit,
    path: Option<String>,
    metadata: &Metadata,
    body: BoxStream<'static, Result<Bytes>>,
    boundary: String,
) -> Result<Vec<WrittenFile>> {
    let backlog = Arc::new(Backlog::default());
    let bounded = backlog.clone().limit(body);
    let invalid = |error| match error {
        multer::Error::StreamReadFailed(error) => Error::bad_request(format!("the form is invalid: {error}")),
        error => Error::bad_request(format!("the form is invalid: {error}")),
    };
    let mut form = multer::Multipart::new(bounded, boundary);
    let mut written = Vec::new();
    while let Some(part) = form.next_field().await.map_err(invalid)? {
        if part.name() != Some("file") {
            continue;
        }
        let Some(path) = path.clone().or_else(|| file_name(&part)) else {
            refuse!(BadRequest, "a file of the form has no name, and the upload has no `path`");
        };
        if written.len() == MAX_FILES {
            refuse!(TooLarge, "the form is over the limit of {MAX_FILES} files");
        }
        backlog.take(PART_BYTES + path.len());
        let bytes = part.map_err(invalid).inspect_ok(|chunk| backlog.take(chunk.len()));
        written.push(write(visit, &path, metadata, bytes).await?);
    }
    if written.is_empty() {
        refuse!(BadRequest, "the form has no part named `file`");
    }
    Ok(written)
}

fn file_name(part: &multer::Field) -> Option<String> {
    let header = part.headers().get(CONTENT_DISPOSITION)?;
    disposition::file_name(str::from_utf8(header.as_bytes()).ok()?)
}

/// The file loses whatever metadata it had.
async fn write(
    visit: &Visit,
    path: &str,
    metadata: &Metadata,
    bytes: impl Stream<Item = Result<Bytes>> + Unpin,
) -> Result<WrittenFile> {
    let mut task = Task::WriteWithMetadata { path: from_home(path)?, metadata: metadata.clone() };
    if metadata.is_empty() && !visit.can(&task).await? {
        task = Task::Write { path: from_home(path)?, mode: None };
    }
    visit.start(task).await?.feed(bytes).await?;
    let absolute = if path.starts_with('/') { path.into() } else { visit.examine(path).await?.path };
    Ok(WrittenFile::at(absolute, metadata.clone()))
}
