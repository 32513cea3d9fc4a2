//! Taking images from registries.

use serde::{Deserialize, Serialize};
use std::fmt;
use utoipa::ToSchema;

/// When the registry is asked what a name stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Pull {
    /// Only if the host does not know yet.
    #[default]
    Missing,
    Always,
    Never,
}

/// For one registry. It serves one build, and is not stored.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Credential {
    pub username: String,
    pub password: String,
    /// In place of those: a refresh token, as `docker login` stores for some registries.
    pub identity_token: Option<String>,
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Credential").field("username", &self.username).finish_non_exhaustive()
    }
}
