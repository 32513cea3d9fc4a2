//! Users' data on its way off the host and back: exports, and what a backup or an unclaimed entry holds.

pub mod export;
pub mod format;
pub mod streams;
pub mod take_in;
