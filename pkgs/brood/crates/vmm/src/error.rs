//! The failure that a VM's owner must tell apart from the others.

/// KVM lacks or refuses something that a blank VM needs, so the host is at fault and no guest is.
///
/// [`crate::Vm::new`] gives it as an error or as an error's context. `anyhow::Error::is` finds both.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct KvmUnusable(String);

impl KvmUnusable {
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}
