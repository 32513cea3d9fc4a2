//! Following a cell of code through its streamed answer.

use super::{Body, Client};
use anyhow::{Result, bail};
use brood_api::{self as api, CellEnd, CellResult, stream};
use bytes::{Buf, BytesMut};
use http_body_util::BodyExt;
use hyper::Method;

pub enum CellOutput<'a> {
    Stdout(&'a [u8]),
    Stderr(&'a [u8]),
    Result(Box<CellResult>),
}

impl Client {
    /// Hands each output to `take` as it arrives. A cell that is cut off is not sent again, since it has run in part.
    pub async fn run_cell(
        &self,
        path: &str,
        request: Body,
        mut take: impl FnMut(CellOutput) -> Result<()>,
    ) -> Result<CellEnd> {
        let mut answer = self.send(Method::POST, path, stream::MEDIA_TYPE, request).await?;
        let mut buffer = BytesMut::new();
        while let Some(Ok(frame)) = answer.frame().await {
            buffer.extend_from_slice(&frame.into_data().unwrap_or_default());
            while let Some((kind, payload)) = stream::decode(&buffer) {
                match kind {
                    stream::STDOUT => take(CellOutput::Stdout(payload))?,
                    stream::STDERR => take(CellOutput::Stderr(payload))?,
                    stream::RESULT => take(CellOutput::Result(serde_json::from_slice(payload)?))?,
                    stream::CELL_END => return Ok(serde_json::from_slice(payload)?),
                    stream::ERROR => return Err(serde_json::from_slice::<api::Error>(payload)?.into()),
                    _ => {}
                }
                buffer.advance(stream::HEADER + payload.len());
            }
        }
        bail!("the cell was interrupted: {}", self.hang_up())
    }
}
