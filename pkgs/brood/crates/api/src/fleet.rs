//! A host among others: what gateways add to requests and answers, and draining.

use serde::{Deserialize, Serialize};
use std::fmt;
use utoipa::ToSchema;

/// A request's header, with which a client asks a gateway for the host of that name.
pub const HOST_HEADER: &str = "brood-host";
/// An answer's header, on a create that a gateway passed on and that started nothing. It has the error's code.
pub const REFUSAL_HEADER: &str = "brood-refusal";
/// A listing's header, with the names of the hosts whose sandboxes it lacks.
pub const UNANSWERED_HEADER: &str = "brood-unanswered";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum HostState {
    /// Since it booted, it has not yet built its declared templates and filled their pools. Gateways send it no creates.
    Warming,
    #[default]
    Ready,
    /// It starts and resumes no sandbox.
    Draining,
}

impl fmt::Display for HostState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Drain {
    /// How long sandboxes get to end by themselves, up to 24 hours. By default the host's `drain_timeout`.
    pub timeout_ms: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Drained {
    /// The ids of those that a drain has paused.
    pub paused: Vec<String>,
    /// Those that could not be paused, and run on.
    pub left: Vec<LeftBehind>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Undrained {
    pub resumed: Vec<String>,
    /// Those that could not be resumed, and stay paused.
    pub left: Vec<LeftBehind>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct LeftBehind {
    pub id: String,
    pub reason: String,
}
