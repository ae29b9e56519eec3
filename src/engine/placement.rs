//! Which rails are near which memory, and which CPUs are near the rails.

use slingrail_topology::{PciAddress, Topology};

use crate::device::Device;
use crate::error::{Error, Result};
use crate::rail::RailAttributes;
use crate::settings::Settings;
use crate::sys::bits::set_of;
use crate::sys::{fork, logging, process, signals};

pub(super) struct Locality {
    topology: Option<Topology>,
    /// Each rail's PCI address.
    rails: Vec<Option<PciAddress>>,
    nics: Vec<PciAddress>,
}

impl Locality {
    pub fn new(settings: &Settings, rails: &[RailAttributes]) -> Result<Self> {
        let rails: Vec<_> = rails.iter().map(|rail| rail.pci).collect();
        let mut nics: Vec<_> = rails.iter().flatten().copied().collect();
        nics.dedup();
        // hwloc has a lock for the whole process.
        let delay = fork::delay();
        let topology = match &settings.topology {
            Some(path) => Some(
                signals::blocked(|| Topology::from_xml_file(path))
                    .map_err(|error| Error::Topology(error.to_string()))?,
            ),
            None if nics.is_empty() => None,
            None => signals::blocked(Topology::discover)
                .inspect_err(|error| logging::warn!("all NICs will serve all memory: {error}"))
                .ok(),
        };
        drop(delay);
        for warning in topology.iter().flat_map(Topology::warnings).filter(|_| nics.len() > 1) {
            logging::warn!("{warning}");
        }
        Ok(Self { topology, rails, nics })
    }

    pub fn rails_near(&self, address: usize, device: Option<&Device>) -> u64 {
        let near =
            self.topology.as_ref().filter(|_| self.nics.len() > 1).and_then(
                |topology| match device {
                    Some(device) => {
                        Some(topology.nics_near_gpu(device.pci_bus_id().parse().ok()?, &self.nics))
                    }
                    None => Some(
                        topology
                            .nics_near_numa_node(process::bound_numa_node(address)?, &self.nics),
                    ),
                },
            );
        set_of(&self.rails, |pci| {
            near.as_ref().zip(*pci).is_none_or(|(near, pci)| near.contains(&pci))
        })
    }

    pub fn cpus_near<'a>(&self, rails: impl Iterator<Item = &'a RailAttributes>) -> Vec<usize> {
        let nics = rails.filter_map(|rail| self.topology.as_ref().zip(rail.pci));
        nics.flat_map(|(topology, nic)| topology.cpus_near(nic)).collect()
    }
}
