//! Checkpoints of a sandbox, and going back to them.

use super::Sandbox;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateCheckpoint {
    /// It can stand for the id. No other checkpoint of the sandbox may have it.
    pub name: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Checkpoint {
    pub id: String,
    pub name: Option<String>,
    pub created_at: String,
    /// Only an undo step has it: the start of the command or the file request that came next.
    pub before: Option<String>,
    /// The room that it takes beyond the checkpoint before it. This counts in its key's quota of storage.
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RollBackSandbox {
    /// An id or a name. By default, the newest checkpoint that is not an undo step.
    pub checkpoint: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct RolledBack {
    pub sandbox: Sandbox,
    /// The checkpoint that it went back to.
    pub checkpoint: Checkpoint,
}
