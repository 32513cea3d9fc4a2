//! API keys.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateKey {
    /// What a key makes belongs to its name.
    pub name: String,
    /// It may do all that a client of the unix socket may, and has no quotas.
    #[serde(default)]
    pub admin: bool,
    #[serde(default)]
    pub quotas: Quotas,
    /// It gets what an earlier key of this name left. Without this, such a name is refused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub take_over: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Quotas {
    /// Running at once.
    pub sandboxes: u32,
    /// Of those together.
    pub vcpus: u32,
    pub memory_mib: u32,
    /// Its templates and uploads, the full size of its volumes and paused sandboxes, and what its running sandboxes have
    /// written to their own disks.
    pub storage_mib: u32,
    pub templates: u32,
}

impl Default for Quotas {
    fn default() -> Self {
        Self { sandboxes: 100, vcpus: 200, memory_mib: 64 << 10, storage_mib: 256 << 10, templates: 32 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct ApiKey {
    pub name: String,
    pub admin: bool,
    pub quotas: Quotas,
    /// When it was made or last rotated. The start of 1970 for a declared key.
    pub created_at: String,
    /// Whether it belongs to the configuration, and not to the API.
    #[serde(default)]
    pub declared: bool,
    /// The key itself, in the answer that creates or rotates it and never again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}
