//! The port of a sandbox that a request names by its host name, as in `PORT-ID.` before that of `preview_url`.

use axum::http::header::{self, HeaderMap};

pub struct Target {
    pub id: String,
    pub port: u16,
}

impl Target {
    /// Reads the target from the request's host name. Returns `None` unless that is a preview's.
    pub fn of(headers: &HeaderMap, preview_url: &str) -> Option<Self> {
        let host = headers.get(header::HOST)?.to_str().ok()?.split(':').next()?.to_ascii_lowercase();
        let (label, domain) = host.split_once('.')?;
        let (_scheme, authority) = preview_url.split_once("://")?;
        let our_domain = authority.split(':').next()?;
        if domain.trim_end_matches('.') != our_domain {
            return None;
        }
        let (port, id) = label.split_once('-')?;
        Some(Self { id: id.into(), port: port.parse().ok()? })
    }

    /// Cuts a long id short, since errors quote it and anybody can send one.
    pub fn clipped(mut self) -> Self {
        self.id.truncate(self.id.floor_char_boundary(64));
        self
    }
}
