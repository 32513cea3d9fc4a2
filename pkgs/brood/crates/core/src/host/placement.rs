//! Which CPUs and which NUMA node each worker gets. Nodes take turns.

use crate::error::Result;
use crate::refuse;
use crate::support::kibibytes;
use brood_config::parse_cpu_list;
use brood_wire::zygote::{Placement, Shape};
use std::fs::read_to_string;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SYSTEM: &str = "/sys/devices/system";

struct Node {
    id: u16,
    cpus: Vec<u16>,
    memory_mib: u64,
}

pub struct Topology {
    /// The CPUs that workers may use. An empty list allows all.
    allowed: Vec<u16>,
    /// This is empty unless the host has several nodes.
    nodes: Vec<Node>,
    turn: AtomicUsize,
}

impl Topology {
    pub fn read(allowed: &[u16]) -> Result<Self> {
        // A kernel without NUMA has no such folder.
        let list = |file: &str| {
            parse_cpu_list(&read_to_string(format!("{SYSTEM}/{file}")).unwrap_or_default())
                .unwrap_or_default()
        };
        let usable = allowed.is_empty() || list("cpu/online").iter().any(|cpu| allowed.contains(cpu));
        if !usable {
            refuse!(Internal, "none of worker_cpus is online");
        }
        let mut nodes = Vec::new();
        let online_nodes = list("node/online");
        let ids = if online_nodes.len() > 1 { online_nodes } else { Vec::new() };
        for id in ids {
            let mut cpus = list(&format!("node/node{id}/cpulist"));
            cpus.retain(|cpu| allowed.is_empty() || allowed.contains(cpu));
            let meminfo = read_to_string(format!("{SYSTEM}/node/node{id}/meminfo"))?;
            let memory_mib = kibibytes(&meminfo, "MemTotal:")? >> 10;
            nodes.push(Node { id, cpus, memory_mib });
        }
        Ok(Self { allowed: allowed.into(), nodes, turn: 0.into() })
    }

    /// Chooses the next node that the VM fits in. A VM that fits in none is left to the kernel.
    pub fn place(&self, shape: Shape) -> Placement {
        let fits = |node: &&Node| {
            node.cpus.len() >= shape.vcpus.into() && node.memory_mib >= shape.host_memory_mib()
        };
        let nodes: Vec<_> = self.nodes.iter().filter(fits).collect();
        match self.turn.fetch_add(1, Relaxed).checked_rem(nodes.len()) {
            Some(turn) => Placement { cpus: nodes[turn].cpus.clone(), node: Some(nodes[turn].id) },
            None => Placement { cpus: self.allowed.clone(), node: None },
        }
    }
}
