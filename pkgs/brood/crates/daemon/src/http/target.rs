//! The port of a sandbox that a request names by its host name, as in `PORT-ID.` before that of `preview_url`.

use axum::http::header::{self, HeaderMap};

pub struct Target {
    pub id: String,
    pub port: u16,
}

impl Target {
    /// `None` unless the request is for a preview's host name.
    pub fn of(headers: &HeaderMap, preview_url: &str) -> Option<Self> {
        let host = headers.get(header::HOST)?.to_str().ok()?.split(':').next()?.to_ascii_lowercase();
        let ((label, domain), ours) =
            (host.split_once('.')?, preview_url.split_once("://")?.1.split(':').next()?);
        let (port, id) = label.split_once('-').filter(|_| domain.trim_end_matches('.') == ours)?;
        Some(Self { id: id.into(), port: port.parse().ok()? })
    }

    /// Errors quote the id, and anybody can send one.
    pub fn clipped(mut self) -> Self {
        self.id.truncate(self.id.floor_char_boundary(64));
        self
    }
}
