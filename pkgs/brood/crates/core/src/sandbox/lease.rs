//! What a worker is told about the sandbox that it runs.

use super::model::Sandbox;
use super::stored::to_record;
use crate::host::policy;
use crate::state::defaults::Defaults;
use crate::state::label::Label;
use brood_wire::worker::Lease;
use std::num::NonZeroU64;

/// The worker repeats this to the next daemon.
pub fn label_of(sandbox: &Sandbox, defaults: &Defaults) -> String {
    Label::encode_lease(&to_record(sandbox), defaults)
}

/// The label, with the limits that the worker enforces.
pub fn lease_of(sandbox: &Sandbox, defaults: &Defaults) -> Lease {
    let profile = &sandbox.profile;
    let limits = &profile.limits;
    Lease {
        label: label_of(sandbox, defaults),
        timeout: profile.worker_timeout(),
        processes: limits.processes,
        disk_bytes_per_second: limits
            .disk_mib_per_second
            .and_then(|mib| NonZeroU64::new(u64::from(mib) << 20)),
        disk_requests_per_second: limits.disk_iops.and_then(|count| NonZeroU64::new(count.into())),
        console_bytes: limits.console_kib.map(|kib| kib << 10),
        network_bytes_per_second: policy::bytes_per_second(&profile.network),
    }
}
