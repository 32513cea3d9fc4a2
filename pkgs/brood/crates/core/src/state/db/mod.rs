//! The state database. It has a thread of its own, so that no sync to disk holds up a request.

mod host;
mod keys;
mod rows;
mod sandboxes;
mod schema;
mod template_builds;
mod templates;
#[cfg(test)]
mod tests;
mod thread;

pub use host::Mark;
pub use keys::KeyHolder;
pub use rows::Rows;
pub use template_builds::BuildRecord;
pub use templates::TemplateRow;
pub use thread::{Db, Receipt};
