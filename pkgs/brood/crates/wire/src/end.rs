//! A worker's end record: a file that outlives the worker, and says why it ended.
//!
//! The record is plain text, because signal handlers write it too. After [`END_RECORD_HEADER`] comes a line with the
//! cause, a space and the reason. The rest is the guest's console.

use std::fmt;

pub const END_RECORD_HEADER: &str = "brood-end 1\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndCause {
    Exited,
    Abandoned,
    Deleted,
    TimedOut,
    OutOfMemory,
    Panicked,
    Seccomp,
    Killed,
    HostRestarted,
    Failed,
    /// KVM would not make the blank VM, so the worker never greeted. The API shows this as `Failed`.
    KvmUnusable,
}

impl EndCause {
    /// The word that stands for the cause in an end record.
    fn word(self) -> &'static str {
        match self {
            Self::Exited => "exited",
            Self::Abandoned => "abandoned",
            Self::Deleted => "deleted",
            Self::TimedOut => "timed_out",
            Self::OutOfMemory => "out_of_memory",
            Self::Panicked => "panicked",
            Self::Seccomp => "seccomp",
            Self::Killed => "killed",
            Self::HostRestarted => "host_restarted",
            Self::Failed => "failed",
            Self::KvmUnusable => "kvm_unusable",
        }
    }

    /// A word from a later release reads as `Failed`.
    fn from_word(word: &str) -> Self {
        match word {
            "exited" => Self::Exited,
            "abandoned" => Self::Abandoned,
            "deleted" => Self::Deleted,
            "timed_out" => Self::TimedOut,
            "out_of_memory" => Self::OutOfMemory,
            "panicked" => Self::Panicked,
            "seccomp" => Self::Seccomp,
            "killed" => Self::Killed,
            "host_restarted" => Self::HostRestarted,
            "kvm_unusable" => Self::KvmUnusable,
            _ => Self::Failed,
        }
    }
}

impl fmt::Display for EndCause {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.word())
    }
}

/// Returns the cause, the reason and the console. A worker that was killed leaves no record.
pub fn parse_end_record(bytes: &[u8]) -> Option<(EndCause, String, &[u8])> {
    let mut parts = bytes.strip_prefix(END_RECORD_HEADER.as_bytes())?.splitn(2, |byte| *byte == b'\n');
    let line = String::from_utf8_lossy(parts.next()?);
    let console = parts.next()?;
    let (cause, reason) = line.split_once(' ')?;
    Some((EndCause::from_word(cause), reason.into(), console))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_released_word_is_written_as_it_is_read() {
        let words =
            "exited abandoned deleted timed_out out_of_memory panicked seccomp killed host_restarted failed";
        for word in words.split(' ') {
            assert_eq!(EndCause::from_word(word).to_string(), word);
        }
    }

    #[test]
    fn a_cause_from_a_later_release_is_a_failure() {
        let record = parse_end_record(b"brood-end 1\nevicted it was moved\nconsole");
        assert_eq!(record, Some((EndCause::Failed, "it was moved".into(), &b"console"[..])));
    }
}
