//! The JSON of envd. Its Connect calls follow the JSON mapping of Protocol Buffers, in which a `oneof` is an object
//! with one field, an enum's value is its name, and a 64-bit number is a string.

pub mod connect;
pub mod filesystem;
pub mod process;
pub mod transfer;
pub mod watch;
