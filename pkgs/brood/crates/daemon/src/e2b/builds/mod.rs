//! `Template.build`: a client asks for a build, uploads an archive for each COPY, starts it, and polls its status.

mod archives;
mod handlers;
mod log;
mod messages;
mod steps;
mod table;
mod uploads;

pub use handlers::{create, start, status};
pub use table::Builds;
pub use uploads::{UPLOADS, upload, upload_link};
