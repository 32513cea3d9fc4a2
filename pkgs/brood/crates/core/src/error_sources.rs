//! From the errors of libraries and of the crates below the core, to the core's own.

use crate::error::{Detail, Error};
use brood_api::ErrorCode;

/// The crates below the core return these. One may hold an error of ours, which a callback gave them.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        let message = format!("{error:#}");
        if let Some(ours) = error.downcast_ref::<Self>() {
            return Self { message, ..ours.clone() };
        }
        let code = error.downcast_ref::<brood_api::Error>().map_or(ErrorCode::Internal, |coded| coded.code);
        Self { code, detail: detail_of(&error), message }
    }
}

fn detail_of(error: &anyhow::Error) -> Option<Detail> {
    let io_kind = error.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    if error.is::<brood_image::Unreadable>() {
        Some(Detail::ImageUnreadable)
    } else if error.is::<brood_image::Unavailable>() || io_kind == Some(std::io::ErrorKind::StorageFull) {
        Some(Detail::HostAtFault)
    } else {
        None
    }
}

/// Lets `?` turn each of these into an error of ours, with its chain of causes in the message.
macro_rules! convert_from {
    ($($source:ty),+ $(,)?) => {
        $(impl From<$source> for Error {
            fn from(error: $source) -> Self {
                anyhow::Error::from(error).into()
            }
        })+
    };
}

convert_from!(
    brood_api::Error,
    brood_wire::frame::FrameError,
    rusqlite::Error,
    rusqlite::types::FromSqlError,
    rustix::io::Errno,
    serde_json::Error,
    std::fmt::Error,
    std::fs::TryLockError,
    std::io::Error,
    std::num::ParseIntError,
    std::num::TryFromIntError,
    std::time::SystemTimeError,
    tempfile::PersistError,
    tokio::sync::AcquireError,
    tokio::sync::oneshot::error::RecvError,
    tokio::task::JoinError,
    tokio::time::error::Elapsed,
);

#[test]
fn a_code_survives_context_and_a_trip_through_a_lower_crate() {
    let refusal = Error::new(ErrorCode::OverQuota, "too much").context("cannot write");
    let returned = Error::from(anyhow::Error::from(refusal).context("cannot pull"));
    assert_eq!(returned, Error::new(ErrorCode::OverQuota, "cannot pull: cannot write: too much"));
}
