//! Cells of code, for a sandbox whose template runs the code interpreter.

use super::{CreateSandbox, Env};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::ToSchema;

/// The template that has the interpreter. E2B's SDKs ask for it by this name.
pub const INTERPRETER_TEMPLATE: &str = "code-interpreter-v1";
/// The port of a sandbox's loopback on which its interpreter listens.
pub const INTERPRETER_PORT: u16 = 49999;
/// The most bytes of JSON in one result. The interpreter has the same limit.
pub const MAX_RESULT_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Cell {
    pub code: String,
    /// `python`, `javascript` or `bash`. By default that of `context`, or else `python`.
    pub language: Option<String>,
    /// The name of the state to run in, which is made if it is new. By default each language has one.
    pub context: Option<String>,
    /// Empty the context first, which also ends a cell that is running there.
    #[serde(default)]
    pub restart: bool,
    /// Over the sandbox's, for this cell alone.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, String>)]
    pub env: Env,
    /// After this long, the cell is interrupted. Its context keeps its state.
    pub timeout_ms: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCell {
    pub sandbox: CreateSandbox,
    pub cell: Cell,
}

/// The value of a cell's last expression, or something that it displayed, in each form that it has.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CellResult {
    /// Whether it is the value of the last expression.
    pub is_main_result: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub html: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub markdown: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latex: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub svg: Option<String>,
    /// In base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub png: Option<String>,
    /// In base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub jpeg: Option<String>,
    /// In base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pdf: Option<String>,
    /// A list, a dictionary or a plain object, as JSON.
    // It stays text, since a guest's JSON would take many times its size as a tree.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    pub json: Option<Box<RawValue>>,
    /// A table of pandas, as a list of values for each column's name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Value>)]
    pub data: Option<Box<RawValue>>,
}

/// What a cell raised. For bash, the name is `ExitStatus` and the value is the status.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct CellError {
    pub name: String,
    pub value: String,
    pub traceback: String,
}

/// The last frame of a cell's streamed answer.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct CellEnd {
    pub error: Option<CellError>,
    pub timed_out: bool,
}

/// The JSON answer for a cell.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct CellOutcome {
    pub stdout: String,
    pub stderr: String,
    pub results: Vec<CellResult>,
    pub error: Option<CellError>,
    pub timed_out: bool,
    /// Whether output past the first 4 MiB of a stream, or results past 16 MiB or 1,000, were dropped. A streamed answer
    /// has no such limits.
    pub truncated: bool,
}
