//! The plain data that a topology is made of.

use std::fmt;

use serde::Serialize;

use crate::PciAddress;

/// A GPU: one PCI function. An MI250X is two of these, and a partitioned MI300A is one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Gpu {
    /// Its PCI address.
    pub pci_bus_id: PciAddress,
    /// What to call it, such as `AMD MI250X`.
    pub model: String,
    /// The names that drivers give it, such as `rsmi0`.
    pub os_names: Vec<String>,
    /// The OS indexes of the NUMA nodes that it is local to; empty if unknown.
    pub numa_nodes: Vec<u32>,
    /// Its nearest fabric NICs.
    pub nics: Vec<PciAddress>,
    /// Why it has those NICs.
    pub reason: Reason,
}

/// A network adapter: one PCI function.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Nic {
    /// Its PCI address.
    pub pci_bus_id: PciAddress,
    /// The network that it is for.
    pub kind: NicKind,
    /// The names that drivers give it, such as `hsn0`.
    pub os_names: Vec<String>,
    /// The OS indexes of the NUMA nodes that it is local to; empty if unknown.
    pub numa_nodes: Vec<u32>,
}

/// A NUMA node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NumaNode {
    /// The operating system's number for it.
    pub os_index: u32,
    /// The OS indexes of its CPUs.
    pub cpus: Vec<usize>,
    /// Its nearest fabric NICs.
    pub nics: Vec<PciAddress>,
}

/// The network that an adapter is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum NicKind {
    /// HPE Slingshot.
    Cassini,
    /// InfiniBand.
    InfiniBand,
    /// AWS Elastic Fabric Adapter.
    Efa,
    /// Ethernet, with or without RoCE.
    Ethernet,
    /// Anything else, such as Wi-Fi.
    Other,
}

impl NicKind {
    /// Whether this is a Cassini, InfiniBand or EFA adapter.
    pub fn is_fabric(self) -> bool {
        matches!(self, Self::Cassini | Self::InfiniBand | Self::Efa)
    }
}

impl fmt::Display for NicKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cassini => "Cassini",
            Self::InfiniBand => "InfiniBand",
            Self::Efa => "EFA",
            Self::Ethernet => "Ethernet",
            Self::Other => "other network",
        })
    }
}

/// Why a GPU is paired with its NICs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Reason {
    /// They are below one PCIe switch.
    SamePcieSwitch,
    /// They are below one PCI host bridge.
    SameHostBridge,
    /// They are local to one NUMA node.
    SameNumaNode,
    /// They are on one CPU package, but different NUMA nodes.
    SamePackage,
    /// The GPU's package has no NIC.
    OtherPackage,
    /// The tree could not tell, but the machine is an HPE Cray EX235a, whose wiring is known.
    Ex235aWiring,
    /// Locality is missing, so the NICs were shared out evenly.
    Balanced,
    /// The machine has no fabric NIC.
    NoNic,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SamePcieSwitch => "same PCIe switch",
            Self::SameHostBridge => "same host bridge",
            Self::SameNumaNode => "same NUMA node",
            Self::SamePackage => "same package",
            Self::OtherPackage => "other package",
            Self::Ex235aWiring => "EX235a wiring",
            Self::Balanced => "balanced, no locality",
            Self::NoNic => "no fabric NIC",
        })
    }
}
