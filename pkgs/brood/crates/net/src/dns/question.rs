//! What the resolver asks its parent about a query, and what the parent answers.

use serde::{Deserialize, Serialize};
use std::net::Ipv4Addr;

/// Further addresses of one answer are passed on, but not opened.
pub const MAX_ADDRESSES: usize = 128;

/// From the resolver to its parent: once before a query leaves, and again before its answer is passed on.
#[derive(Debug, Serialize, Deserialize)]
pub struct Question {
    pub guest: Ipv4Addr,
    /// When it asks the second time, the resolver repeats this from the first verdict.
    pub since: Option<i64>,
    /// In lower case, with no final dot.
    pub name: String,
    pub addresses: Vec<Ipv4Addr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Allowed {
        since: i64,
    },
    /// The name is an alias in the guest's private network, of the members at these addresses.
    Members(Vec<Ipv4Addr>),
    Forbidden,
    /// The guest that asked has ended, and its address may be another's.
    Gone,
}
