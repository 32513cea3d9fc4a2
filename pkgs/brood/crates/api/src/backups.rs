//! Getting stored things back: from a backup, or from files that the database does not know.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The names of all that the backup had. The host now has each.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Restored {
    pub keys: Vec<String>,
    pub volumes: Vec<String>,
    pub templates: Vec<String>,
    /// They are paused, and have their old ids.
    pub sandboxes: Vec<String>,
}

/// Files of users that the database does not know, as after it was lost or replaced by an older copy.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Unclaimed {
    pub name: String,
    /// `sandbox ID` or `template NAME`. Null if only the database that it was stored with can tell.
    pub subject: Option<String>,
    /// The name of the API key that it belongs to.
    pub owner: Option<String>,
    /// The room that it takes, with its root disk.
    pub bytes: u64,
}
