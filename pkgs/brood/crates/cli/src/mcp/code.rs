//! The tool that runs cells of code.

use super::excerpt::Excerpt;
use super::{Failure, Server, milliseconds};
use crate::client::{Body, CellOutput, sandbox_route};
use anyhow::Context;
use base64::prelude::{BASE64_STANDARD, Engine};
use brood_api::{Cell, CellEnd, CellResult, Env};
use rmcp::handler::server::wrapper::Parameters;
use rmcp::model::{CallToolResult, ContentBlock};
use rmcp::schemars::{self, JsonSchema};
use rmcp::{tool, tool_router};
use serde::{Deserialize, Serialize};
use std::num::NonZeroU32;

const DEFAULT_TIMEOUT_MS: u64 = 120_000;
/// Models take only so many images in one message, and none that is large.
const MAX_IMAGES: usize = 8;
const MAX_IMAGE_BYTES: usize = 3 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Run {
    code: String,
    /// Leave it out the first time, to get a new sandbox. Then pass the one from the answer, to keep your state.
    sandbox_id: Option<String>,
    /// python, javascript or bash. By default python.
    language: Option<String>,
    /// Environment variables for this cell.
    #[serde(default)]
    env: Env,
    /// After this long, the cell is interrupted. By default 120.
    timeout_seconds: Option<NonZeroU32>,
    /// Drop all of the language's variables first. It also ends an earlier cell that is stuck.
    #[serde(default)]
    restart: bool,
}

#[derive(Serialize)]
struct Report {
    sandbox_id: String,
    stdout: String,
    stderr: String,
    /// The text of the last expression's value, and of all that the cell displayed.
    results: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    timed_out: bool,
    omitted_bytes: u64,
    omitted_images: u64,
}

/// What a model gets to see of a cell's output.
struct Gathered {
    limit: usize,
    stdout: Excerpt,
    stderr: Excerpt,
    results: Excerpt,
    images: Vec<ContentBlock>,
    omitted_images: u64,
}

impl Gathered {
    fn new(limit: usize) -> Self {
        Self {
            limit,
            stdout: Excerpt::new(limit),
            stderr: Excerpt::new(limit),
            results: Excerpt::new(limit),
            images: Vec::new(),
            omitted_images: 0,
        }
    }

    fn add(&mut self, output: CellOutput) {
        match output {
            CellOutput::Stdout(text) => self.stdout.push(text),
            CellOutput::Stderr(text) => self.stderr.push(text),
            CellOutput::Result(result) => self.add_result(*result),
        }
    }

    fn add_result(&mut self, result: CellResult) {
        if let Some(text) = result.text {
            self.results.push(format!("{text}\n").as_bytes());
        }
        let (base64, media_type, signature): (_, _, &[u8]) = match (result.png, result.jpeg) {
            (Some(png), _) => (png, "image/png", b"\x89PNG"),
            (None, Some(jpeg)) => (jpeg, "image/jpeg", b"\xff\xd8\xff"),
            (None, None) => return,
        };
        // A model's API refuses the whole conversation over one block that is no image.
        let image = BASE64_STANDARD.decode(base64.trim()).unwrap_or_default();
        if image.starts_with(signature) && image.len() <= MAX_IMAGE_BYTES && self.images.len() < MAX_IMAGES {
            self.images.push(ContentBlock::image(base64.trim(), media_type));
        } else {
            self.omitted_images += 1;
        }
    }

    fn finish(self, sandbox_id: String, end: CellEnd) -> serde_json::Result<CallToolResult> {
        let (stdout, stdout_gap) = self.stdout.finish();
        let (stderr, stderr_gap) = self.stderr.finish();
        let (results, results_gap) = self.results.finish();
        let error = end.error.map(|error| {
            let text = format!("{}: {}\n{}", error.name, error.value, error.traceback);
            Excerpt::of(text.as_bytes(), self.limit).finish().0
        });
        let report = Report {
            sandbox_id,
            stdout,
            stderr,
            results,
            error,
            timed_out: end.timed_out,
            omitted_bytes: stdout_gap + stderr_gap + results_gap,
            omitted_images: self.omitted_images,
        };
        // It has no structured content, since clients that find some leave out the images.
        let mut blocks = vec![ContentBlock::text(serde_json::to_string(&report)?)];
        blocks.extend(self.images);
        Ok(CallToolResult::success(blocks))
    }
}

#[tool_router(router = code_tools, vis = "pub(super)")]
impl Server {
    /// Run a cell of code, as in a notebook: variables last from one call to the next, and you get the output, the
    /// value of the last expression, and charts as images. Python has numpy, pandas and matplotlib, and
    /// `!pip install NAME` adds more. The other tools work on the same sandbox, whose folder is /home/user.
    #[tool(annotations(title = "Run code", destructive_hint = true, open_world_hint = true))]
    async fn run_code(&self, Parameters(run): Parameters<Run>) -> Result<CallToolResult, Failure> {
        let id = match run.sandbox_id {
            Some(id) => {
                self.route(&id).await?;
                id
            }
            None => {
                let template = self.options.code_template.clone();
                let lifetime_ms = self.lifetime(None)?;
                let sandbox = self.create(template, Env::new(), lifetime_ms, false).await?;
                sandbox.id
            }
        };
        let cell = Cell {
            code: run.code,
            language: run.language,
            context: None,
            restart: run.restart,
            env: run.env,
            timeout_ms: Some(run.timeout_seconds.map_or(DEFAULT_TIMEOUT_MS, milliseconds)),
        };
        let mut gathered = Gathered::new(self.options.max_output);
        let gather = |output: CellOutput| {
            gathered.add(output);
            Ok(())
        };
        let path = sandbox_route(&id) + "/code";
        let end = self.client.run_cell(&path, Body::json(&cell)?, gather).await;
        // The model has to learn of a sandbox that was made for this call, whatever became of the cell.
        let end = end.with_context(|| format!("in the sandbox {id}"))?;
        Ok(gathered.finish(id, end)?)
    }
}

#[test]
fn only_a_few_real_images_reach_the_model() {
    let mut gathered = Gathered::new(1024);
    let png = BASE64_STANDARD.encode(b"\x89PNG");
    for image in ["not base64", "aGk="].into_iter().chain([png.as_str(); MAX_IMAGES + 1]) {
        let result = format!(r#"{{"is_main_result": false, "png": "{image}"}}"#);
        gathered.add_result(serde_json::from_str(&result).unwrap());
    }
    assert_eq!((gathered.images.len(), gathered.omitted_images), (MAX_IMAGES, 3));
}
