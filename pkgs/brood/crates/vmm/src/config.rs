//! What a VM is made with.

pub struct Config {
    pub vcpus: u8,
    pub memory_mib: u32,
    /// The host's vsock port. It accepts the guest's first connection and no other.
    pub vsock_port: u32,
    pub mac: [u8; 6],
    /// For `record_working_set`. The guest then has no huge pages.
    pub records_pages: bool,
}
