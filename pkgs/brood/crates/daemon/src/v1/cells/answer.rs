//! A cell's answer: one JSON object, or a stream of frames if the client accepts that.

use super::running::{Running, Step};
use crate::http::Answer;
use crate::v1::answer::{MAX_COLLECTED, accepts_frames, json_frame};
use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use brood_api::{CellOutcome, MAX_RESULT_BYTES, stream};
use brood_core::Result;
use futures_util::StreamExt;
use std::convert::Infallible;

/// How many results a JSON answer holds.
const MAX_RESULTS: usize = 1000;

pub async fn for_accepted_type(headers: &HeaderMap, running: Running) -> Answer<Response> {
    if accepts_frames(headers) {
        return Ok(stream_frames(running));
    }
    Ok(Json(collect(running).await?).into_response())
}

async fn collect(mut running: Running) -> Result<CellOutcome> {
    let mut outcome = CellOutcome::default();
    let mut room_for_results = MAX_RESULT_BYTES;
    loop {
        let step = running.next().await?;
        let given = byte_count(&step);
        let kept = match step {
            Step::Stdout(text) => append(&mut outcome.stdout, &text),
            Step::Stderr(text) => append(&mut outcome.stderr, &text),
            Step::Result(result, length)
                if length <= room_for_results && outcome.results.len() < MAX_RESULTS =>
            {
                room_for_results -= length;
                outcome.results.push(*result);
                length
            }
            Step::Result(..) => 0,
            Step::End(end) => {
                return Ok(CellOutcome { error: end.error, timed_out: end.timed_out, ..outcome });
            }
        };
        outcome.truncated |= kept < given;
        running.keep(kept);
    }
}

fn byte_count(step: &Step) -> usize {
    match step {
        Step::Stdout(text) | Step::Stderr(text) => text.len(),
        Step::Result(_, length) => *length,
        Step::End(_) => 0,
    }
}

/// Adds as much as fits, and returns how many bytes that was.
fn append(output: &mut String, text: &str) -> usize {
    let length = text.floor_char_boundary(MAX_COLLECTED - output.len());
    output.push_str(&text[..length]);
    length
}

/// The next step is read only when the client's socket has room, which is the back-pressure.
fn stream_frames(running: Running) -> Response {
    let frames = futures_util::stream::unfold(Some(running), async |running| {
        let mut running = running?;
        let step = running.next().await;
        let is_last = matches!(step, Ok(Step::End(_)) | Err(_));
        let frame = frame_of(step);
        let still_running = if is_last { None } else { Some(running) };
        Some((frame, still_running))
    });
    let body = Body::from_stream(frames.map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, stream::MEDIA_TYPE)], body).into_response()
}

fn frame_of(step: Result<Step>) -> Vec<u8> {
    match step {
        Ok(Step::Stdout(text)) => stream::encode(stream::STDOUT, text.as_bytes()),
        Ok(Step::Stderr(text)) => stream::encode(stream::STDERR, text.as_bytes()),
        Ok(Step::Result(result, _)) => json_frame(stream::RESULT, &result),
        Ok(Step::End(end)) => json_frame(stream::CELL_END, &end),
        Err(error) => json_frame(stream::ERROR, &brood_api::Error::from(error)),
    }
}

#[test]
fn output_is_cut_between_characters() {
    let mut output = "x".repeat(MAX_COLLECTED - 4);
    assert_eq!(append(&mut output, "€€"), 3);
    assert!(output.ends_with("x€"));
}
