//! The wiring of the HPE Cray EX235a blade (Frontier, LUMI-G, Tioga), whose firmware can hide it.
//!
//! Each MI250X module holds two GPUs and has one Cassini NIC. Bus numbers do not show which: GPU
//! `c9` is as far from NIC `c5` as from its own, `cd`.

use crate::tree::Tree;
use crate::{NicKind, PciAddress};

struct Module {
    gpus: [PciAddress; 2],
    nic: PciAddress,
    /// With the usual four NUMA nodes.
    numa_node: u32,
}

const fn bus(number: u8) -> PciAddress {
    PciAddress::new(0, number, 0, 0)
}

static MODULES: [Module; 4] = [
    Module { gpus: [bus(0xc1), bus(0xc6)], nic: bus(0xc5), numa_node: 3 },
    Module { gpus: [bus(0xc9), bus(0xce)], nic: bus(0xcd), numa_node: 1 },
    Module { gpus: [bus(0xd1), bus(0xd6)], nic: bus(0xd5), numa_node: 0 },
    Module { gpus: [bus(0xd9), bus(0xde)], nic: bus(0xdd), numa_node: 2 },
];

fn module_of(address: PciAddress) -> Option<&'static Module> {
    MODULES.iter().find(|module| module.nic == address || module.gpus.contains(&address))
}

/// Recognises the blade by its devices and their addresses, since exports often have the product
/// name scrubbed.
pub(crate) fn is_blade(tree: &Tree) -> bool {
    let mut cassinis =
        tree.nics.iter().filter(|nic| nic.ids.nic_kind() == Some(NicKind::Cassini)).peekable();
    !tree.gpus.is_empty()
        && cassinis.peek().is_some()
        && cassinis.all(|nic| MODULES.iter().any(|module| module.nic == nic.address))
        && tree.gpus.iter().all(|gpu| {
            gpu.ids.is_mi250x() && MODULES.iter().any(|module| module.gpus.contains(&gpu.address))
        })
}

/// The NIC on the module of `gpu`.
pub(crate) fn wired_nic(gpu: PciAddress) -> Option<PciAddress> {
    module_of(gpu).map(|module| module.nic)
}

/// Reattaches the blade's devices that lost their locality to their NUMA nodes.
pub(crate) fn restore_locality(tree: &mut Tree) {
    if !is_blade(tree) || !tree.memories.iter().map(|memory| memory.os_index).eq(0..4) {
        return;
    }
    for device in tree.gpus.iter_mut().chain(&mut tree.nics).filter(|device| device.lost_locality) {
        if let Some(module) = module_of(device.address) {
            let memory = &tree.memories[module.numa_node as usize];
            device.ancestors.splice(..0, memory.ancestors.iter().copied());
            device.numa_nodes = vec![module.numa_node];
        }
    }
}
