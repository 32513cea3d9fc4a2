//! Ties a new worker to its CPUs and its NUMA node. The threads that it starts inherit both, and its
//! seccomp filter lets it change neither.

use anyhow::{Context, Result, ensure};
use brood_wire::zygote::Placement;
use rustix::thread::{CpuSet, sched_setaffinity};

pub fn apply(Placement { cpus, node }: &Placement) -> Result<()> {
    if !cpus.is_empty() {
        let mut set = CpuSet::new();
        cpus.iter()
            .map(|cpu| usize::from(*cpu))
            .filter(|cpu| *cpu < CpuSet::MAX_CPU)
            .for_each(|cpu| set.set(cpu));
        sched_setaffinity(None, &set).with_context(|| format!("cannot run on the CPUs {cpus:?}"))?;
    }
    if let Some(node) = node.map(usize::from) {
        let mut mask = [0u64; 16];
        *mask.get_mut(node / 64).context("there is no such NUMA node")? = 1 << (node % 64);
        // Preferred and not bound: when a node is full, remote memory beats the OOM killer.
        // SAFETY: the kernel reads one bit fewer than it is told, which is the whole of a live local.
        let result = unsafe {
            libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_PREFERRED, &mask, 64 * mask.len() + 1)
        };
        ensure!(result == 0, "cannot use the memory of node {node}: {}", std::io::Error::last_os_error());
    }
    Ok(())
}
