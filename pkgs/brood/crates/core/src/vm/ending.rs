//! Why a worker ended, or is to end.

use brood_api::{EndCause, ErrorCode};
use brood_wire::end::{self, parse_end_record};
use std::fmt::Display;

#[derive(Clone, Debug)]
pub struct Ending {
    pub cause: EndCause,
    pub reason: String,
    pub console: Vec<u8>,
    /// The code of the error for those who were waiting on the worker.
    pub code: ErrorCode,
}

impl Ending {
    pub fn new(cause: EndCause, reason: impl Display) -> Self {
        Self { cause, reason: reason.to_string(), console: Vec::new(), code: ErrorCode::GuestFailed }
    }

    pub fn failed(reason: impl Display) -> Self {
        Self::new(EndCause::Failed, reason)
    }

    /// Reads the end record of a worker that has ended. One that was killed has left that empty.
    pub(super) fn from_record(record: &[u8]) -> Self {
        let Some((cause, reason, console)) = parse_end_record(record) else {
            return Self::new(EndCause::Killed, "its worker was killed");
        };
        let code =
            if cause == end::EndCause::KvmUnusable { ErrorCode::KvmUnusable } else { ErrorCode::GuestFailed };
        Self { cause: cause.into(), reason, console: console.into(), code }
    }
}

#[test]
fn only_the_cause_in_a_record_says_that_kvm_is_unusable() {
    let unusable = Ending::from_record(b"brood-end 1\nkvm_unusable no VM\n");
    assert_eq!(unusable.code, ErrorCode::KvmUnusable);
    assert_eq!(unusable.cause, EndCause::Failed);

    let crashed = Ending::from_record(b"brood-end 1\nfailed KVM_RUN failed\n");
    assert_eq!(crashed.code, ErrorCode::GuestFailed);
}
