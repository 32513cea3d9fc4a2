//! What a worker is told about the sandbox that it runs.

use super::model::Sandbox;
use super::stored::to_record;
use crate::error::Result;
use crate::host::policy;
use crate::refuse;
use crate::state::defaults::Defaults;
use crate::state::label::Label;
use brood_wire::frame::MAX_FRAME;
use brood_wire::worker::Lease;
use std::num::NonZeroU64;

/// A message that is too long breaks the connection, which ends the VM. This leaves room for the message's other fields.
const MAX_LABEL_BYTES: usize = MAX_FRAME - 1024;

/// The worker repeats this to the next daemon.
pub fn label_of(sandbox: &Sandbox, defaults: &Defaults) -> Result<String> {
    let label = Label::encode_lease(&to_record(sandbox), defaults);
    if label.len() > MAX_LABEL_BYTES {
        refuse!(
            TooLarge,
            "the sandbox's variables and policy and its template's are together over the limit of \
             {MAX_LABEL_BYTES} bytes of JSON"
        );
    }
    Ok(label)
}

/// The label, with the limits that the worker enforces.
pub fn lease_of(sandbox: &Sandbox, defaults: &Defaults) -> Result<Lease> {
    let profile = &sandbox.profile;
    let limits = &profile.limits;
    Ok(Lease {
        label: label_of(sandbox, defaults)?,
        timeout: profile.worker_timeout(),
        processes: limits.processes,
        disk_bytes_per_second: limits
            .disk_mib_per_second
            .and_then(|mib| NonZeroU64::new(u64::from(mib) << 20)),
        disk_requests_per_second: limits.disk_iops.and_then(|count| NonZeroU64::new(count.into())),
        console_bytes: limits.console_kib.map(|kib| kib << 10),
        network_bytes_per_second: policy::bytes_per_second(&profile.network),
    })
}
