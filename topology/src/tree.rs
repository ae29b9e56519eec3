//! What pairing needs of hwloc's tree: where each device and NUMA node is attached.

use crate::classify::Ids;
use crate::{NicKind, PciAddress, Reason};

/// An object above a device or NUMA node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ancestor {
    pub id: usize,
    /// How near two devices are if this is the deepest ancestor that they share.
    pub nearness: Reason,
}

impl Ancestor {
    pub fn is_bridge(self) -> bool {
        matches!(self.nearness, Reason::SamePcieSwitch | Reason::SameHostBridge)
    }
}

/// A GPU or a network adapter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Device {
    pub address: PciAddress,
    pub ids: Ids,
    pub listed_name: Option<String>,
    pub os_names: Vec<String>,
    /// The speed of the device's PCIe link in MB/s, or zero if unknown.
    pub link_speed: u32,
    /// The ancestors from the top down, without the machine itself.
    pub ancestors: Vec<Ancestor>,
    /// The OS indexes of the local NUMA nodes; empty if unknown.
    pub numa_nodes: Vec<u32>,
    /// hwloc attached the device to the root, although the machine has several NUMA domains.
    pub lost_locality: bool,
}

impl Device {
    pub fn is_fabric_nic(&self) -> bool {
        self.ids.nic_kind().is_some_and(NicKind::is_fabric)
    }
}

/// A NUMA node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Memory {
    pub os_index: u32,
    pub cpus: Vec<usize>,
    /// The ancestors from the top down, without the machine itself.
    pub ancestors: Vec<Ancestor>,
}

/// One machine. Devices are in order of address, and NUMA nodes in order of OS index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tree {
    pub product: Option<String>,
    /// How near two devices are if they share nothing but the machine.
    pub nearness: Reason,
    pub has_pci: bool,
    pub gpus: Vec<Device>,
    pub nics: Vec<Device>,
    pub memories: Vec<Memory>,
}

impl Tree {
    pub fn nic(&self, address: PciAddress) -> Option<&Device> {
        self.nics.iter().find(|nic| nic.address == address)
    }

    pub fn memory(&self, os_index: u32) -> Option<&Memory> {
        self.memories.iter().find(|memory| memory.os_index == os_index)
    }

    /// The position in `gpus`. ROCm gives a GPU's partitions function numbers that PCI does not have.
    pub fn gpu_position(&self, address: PciAddress) -> Option<usize> {
        let exact = self.gpus.iter().position(|gpu| gpu.address == address);
        exact.or_else(|| self.gpus.iter().position(|gpu| gpu.address.same_device(address)))
    }
}
