//! `Volume`: a client manages volumes with its API key, and reaches the files of one with that volume's token.

mod content;
mod handlers;
mod messages;
mod tokens;

pub use content::{CONTENT, content_router, restate_content};
pub use handlers::{create, inspect, list, remove};
pub use tokens::admit;
