//! Named volumes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateVolume {
    pub name: String,
    /// 16 MiB to 1 TiB. By default 10 GiB. Only what is written takes room on the host.
    pub size_mib: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Volume {
    pub name: String,
    pub size_mib: u32,
    /// The room that it takes on the host.
    pub used_bytes: u64,
    pub created_at: String,
    /// The running and paused sandboxes that have it.
    pub sandboxes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub volume: String,
    /// An absolute path in the sandbox. It is made if it is missing.
    pub path: String,
    /// A volume has one writer or any number of readers.
    #[serde(default)]
    pub read_only: bool,
}
