//! Converts between the public types and their counterparts in the internal protocols.
//!
//! The two are separate so that a change to the JSON cannot change what running workers and paused guests speak.

use crate::{EndCause, FileChange, FileEvent, FileInfo, FileKind, Network, TerminalSize};
use brood_wire::{command, end, net, task};

impl From<end::EndCause> for EndCause {
    fn from(value: end::EndCause) -> Self {
        match value {
            end::EndCause::Exited => Self::Exited,
            end::EndCause::Abandoned => Self::Abandoned,
            end::EndCause::Deleted => Self::Deleted,
            end::EndCause::TimedOut => Self::TimedOut,
            end::EndCause::OutOfMemory => Self::OutOfMemory,
            end::EndCause::Panicked => Self::Panicked,
            end::EndCause::Seccomp => Self::Seccomp,
            end::EndCause::Killed => Self::Killed,
            end::EndCause::HostRestarted => Self::HostRestarted,
            end::EndCause::Failed | end::EndCause::KvmUnusable => Self::Failed,
        }
    }
}

impl From<TerminalSize> for command::TerminalSize {
    fn from(value: TerminalSize) -> Self {
        Self { rows: value.rows, columns: value.columns }
    }
}

impl From<task::FileInfo> for FileInfo {
    fn from(value: task::FileInfo) -> Self {
        Self {
            name: value.name,
            kind: value.kind.into(),
            size: value.size,
            mode: value.mode,
            uid: value.uid,
            gid: value.gid,
            modified_ms: value.modified_ms,
            target: value.target,
        }
    }
}

impl From<task::FileKind> for FileKind {
    fn from(value: task::FileKind) -> Self {
        match value {
            task::FileKind::File => Self::File,
            task::FileKind::Directory => Self::Directory,
            task::FileKind::Symlink => Self::Symlink,
            task::FileKind::Other => Self::Other,
        }
    }
}

impl From<task::FileEvent> for FileEvent {
    fn from(value: task::FileEvent) -> Self {
        Self { kind: value.kind.into(), path: value.path }
    }
}

impl From<task::FileChange> for FileChange {
    fn from(value: task::FileChange) -> Self {
        match value {
            task::FileChange::Watching => Self::Watching,
            task::FileChange::Created => Self::Created,
            task::FileChange::Written => Self::Written,
            task::FileChange::Attributes => Self::Attributes,
            task::FileChange::Moved => Self::Moved,
            task::FileChange::Removed => Self::Removed,
            task::FileChange::Overflow => Self::Overflow,
        }
    }
}

impl From<Network> for net::Network {
    fn from(value: Network) -> Self {
        Self {
            enabled: value.enabled,
            allow: value.allow,
            deny: value.deny,
            mbit_per_second: value.mbit_per_second,
            connections: value.connections,
        }
    }
}

impl From<net::Network> for Network {
    fn from(value: net::Network) -> Self {
        Self {
            enabled: value.enabled,
            allow: value.allow,
            deny: value.deny,
            mbit_per_second: value.mbit_per_second,
            connections: value.connections,
        }
    }
}
