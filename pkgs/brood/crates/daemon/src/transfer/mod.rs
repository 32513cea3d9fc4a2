//! Users' data on its way off the host and back: exports, backups, and unclaimed files.

mod archive;
mod backup;
mod export;
mod format;
mod restore;
mod streams;
mod take_in;
