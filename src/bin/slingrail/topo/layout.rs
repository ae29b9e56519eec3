//! The grouping and the wording that the text and the drawing share.

use std::collections::BTreeMap;
use std::fmt::Display;

use slingrail::topology::{Gpu, Nic, NumaNode, Topology};

/// The devices that are local to one NUMA node, to one set of nodes, or to none that is known.
#[derive(Default)]
pub struct Cluster<'a> {
    pub title: String,
    pub node: Option<&'a NumaNode>,
    pub gpus: Vec<&'a Gpu>,
    pub nics: Vec<&'a Nic>,
}

pub fn groups(topology: &Topology) -> Vec<Cluster<'_>> {
    let mut groups: BTreeMap<Vec<u32>, Cluster> = BTreeMap::new();
    for node in topology.numa_nodes() {
        groups.entry(vec![node.os_index]).or_default().node = Some(node);
    }
    for gpu in topology.gpus() {
        groups.entry(gpu.numa_nodes.clone()).or_default().gpus.push(gpu);
    }
    for nic in topology.nics() {
        groups.entry(nic.numa_nodes.clone()).or_default().nics.push(nic);
    }
    for (nodes, group) in &mut groups {
        group.nics.sort_by_key(|nic| !nic.kind.is_fabric());
        group.title = match nodes[..] {
            [] => "Locality unknown".to_owned(),
            [node] => format!("NUMA node {node}"),
            _ => format!("NUMA nodes {}", ranges(nodes.iter().map(|&node| node as usize))),
        };
    }
    groups.into_values().collect()
}

pub fn machine(topology: &Topology) -> &str {
    topology.machine().unwrap_or("Machine")
}

/// Like `8 GPUs, 4 fabric NICs, 4 NUMA nodes`.
pub fn device_counts(topology: &Topology) -> String {
    let fabric_nics = topology.nics().iter().filter(|nic| nic.kind.is_fabric()).count();
    let counts = [
        (topology.gpus().len(), "GPU"),
        (fabric_nics, "fabric NIC"),
        (topology.numa_nodes().len(), "NUMA node"),
    ];
    list(counts.map(|(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" })))
}

/// Like `CPUs 0-15,64-79`.
pub fn cpus(node: &NumaNode) -> String {
    match node.cpus[..] {
        [] => "no CPUs".to_owned(),
        _ => format!("CPUs {}", ranges(node.cpus.iter().copied())),
    }
}

/// A device's names, cut short where a partitioned GPU has many.
pub fn names(names: &[String]) -> String {
    match names {
        [first, _, _, .., last] => format!("{first} … {last}"),
        _ => list(names),
    }
}

pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

fn ranges(ascending: impl Iterator<Item = usize>) -> String {
    let numbers: Vec<_> = ascending.collect();
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => list(run),
    });
    runs.collect::<Vec<_>>().join(",")
}
