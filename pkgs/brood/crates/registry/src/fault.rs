//! Why a step of a pull failed, which decides what is tried next.

use crate::urls;
use brood_api::{Error, ErrorCode};
use std::time::Duration;
use std::{fmt, io};
use url::Url;

const MAX_QUOTE: usize = 300;

pub enum Fault {
    /// This host's disk. No other source would help.
    Local(io::Error),
    Forbidden(String),
    Lasting(String),
    /// No connection came about, or the other end does not speak TLS.
    Unreachable(String),
    /// Worth another try, after the wait that the registry asks for, if any.
    Passing(String, Option<Duration>),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Local(error)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Local(error) => error.fmt(f),
            Self::Forbidden(why) | Self::Lasting(why) | Self::Unreachable(why) | Self::Passing(why, _) => {
                f.write_str(why)
            }
        }
    }
}

impl Fault {
    pub fn private_address(url: &Url) -> Self {
        Self::admins_only(url, "is at a private address")
    }

    /// Refuses `url` to a tenant. `reason` continues a sentence whose subject is the URL's host.
    pub fn admins_only(url: &Url, reason: &str) -> Self {
        let host = urls::authority(url);
        Self::Forbidden(format!(
            "{host} {reason}, which only an admin's key may pull from, \
             unless [registries.\"{host}\"] has for_all_keys"
        ))
    }

    pub fn malformed(url: &Url) -> Self {
        Self::Lasting(format!("the token or URL for {} is malformed", urls::authority(url)))
    }

    pub fn into_error(self, name: &impl fmt::Display) -> anyhow::Error {
        let code = match self {
            Self::Local(error) => return anyhow::Error::new(error).context(format!("cannot store {name}")),
            Self::Forbidden(_) => ErrorCode::Forbidden,
            _ => ErrorCode::PullFailed,
        };
        Error::new(code, format!("cannot pull {name}: {self}")).into()
    }
}

/// A registry's words, made short and safe for a terminal.
pub fn quote(text: &str) -> String {
    let text = text.trim();
    text[..text.floor_char_boundary(MAX_QUOTE)].replace(char::is_control, " ")
}
