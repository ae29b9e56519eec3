//! The crate's public API: loading a topology, and querying it.

use std::collections::BTreeSet;
use std::env;
use std::path::Path;

use crate::pairing::{nearest, pair_gpus};
use crate::tree::Tree;
use crate::{Error, Gpu, Nic, NumaNode, PciAddress, Reason, ex235a, hwloc};

/// The GPUs, NICs and NUMA nodes of one machine, and which are near which.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    tree: Tree,
    gpus: Vec<Gpu>,
    nics: Vec<Nic>,
    numa_nodes: Vec<NumaNode>,
    warnings: Vec<String>,
}

impl Topology {
    /// Examines this machine or, as hwloc does, reads the file that `HWLOC_XMLFILE` names.
    ///
    /// It binds no thread and starts no GPU runtime.
    pub fn discover() -> Result<Self, Error> {
        match env::var_os("HWLOC_XMLFILE").filter(|path| !path.is_empty()) {
            // hwloc itself would silently ignore a bad file.
            Some(path) => {
                Self::from_xml_file(path.as_ref()).map_err(|error| Error::Environment(error.into()))
            }
            None => hwloc::discover().map(Self::new),
        }
    }

    /// Reads an export made by `lstopo`, of at most 64 MiB.
    pub fn from_xml_file(path: &Path) -> Result<Self, Error> {
        hwloc::import(path).map(Self::new)
    }

    fn new(mut tree: Tree) -> Self {
        ex235a::restore_locality(&mut tree);
        let fabric: Vec<_> =
            tree.nics.iter().filter(|nic| nic.is_fabric_nic()).map(|nic| nic.address).collect();
        let gpus = tree.gpus.iter().zip(pair_gpus(&tree, &fabric)).map(|(gpu, pairing)| Gpu {
            pci_bus_id: gpu.address,
            model: gpu.ids.gpu_model(gpu.listed_name.as_deref()),
            os_names: gpu.os_names.clone(),
            numa_nodes: gpu.numa_nodes.clone(),
            nics: pairing.nics,
            reason: pairing.reason,
        });
        let nics = tree.nics.iter().filter_map(|nic| {
            Some(Nic {
                pci_bus_id: nic.address,
                kind: nic.ids.nic_kind()?,
                os_names: nic.os_names.clone(),
                numa_nodes: nic.numa_nodes.clone(),
            })
        });
        let numa_nodes = tree.memories.iter().map(|memory| NumaNode {
            os_index: memory.os_index,
            cpus: memory.cpus.clone(),
            nics: nearest(&tree, &memory.ancestors, &fabric).0,
        });
        let (gpus, nics, numa_nodes): (Vec<_>, _, _) =
            (gpus.collect(), nics.collect(), numa_nodes.collect());
        Self { warnings: warnings(&tree, &gpus), tree, gpus, nics, numa_nodes }
    }

    /// The NICs among `usable` that memory on `gpu` should use, in the order of `usable`.
    ///
    /// `usable` may hold any network adapters, also ones that the topology lacks. The answer is all
    /// of them if nothing is known, and is empty only if `usable` is.
    pub fn nics_near_gpu(&self, gpu: PciAddress, usable: &[PciAddress]) -> Vec<PciAddress> {
        match self.tree.gpu_position(gpu) {
            Some(position) => pair_gpus(&self.tree, usable).swap_remove(position).nics,
            None => usable.to_vec(),
        }
    }

    /// Like [`nics_near_gpu`](Self::nics_near_gpu), for memory on the NUMA node with this OS index.
    pub fn nics_near_numa_node(&self, os_index: u32, usable: &[PciAddress]) -> Vec<PciAddress> {
        match self.tree.memory(os_index) {
            Some(memory) => nearest(&self.tree, &memory.ancestors, usable).0,
            None => usable.to_vec(),
        }
    }

    /// The OS indexes of the CPUs on the NUMA nodes of `nic`, ascending; empty if unknown.
    ///
    /// They include CPUs that this process may not run on.
    pub fn cpus_near(&self, nic: PciAddress) -> Vec<usize> {
        let nodes = self.tree.nic(nic).into_iter().flat_map(|nic| &nic.numa_nodes);
        let cpus = nodes.filter_map(|&node| self.tree.memory(node)).flat_map(|memory| &memory.cpus);
        cpus.copied().collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// The GPUs that choose `nic` from among the adapters of its sort, fabric or not.
    pub fn gpus_near_nic(&self, nic: PciAddress) -> Vec<PciAddress> {
        let Some(is_fabric) = self.tree.nic(nic).map(|nic| nic.is_fabric_nic()) else {
            return Vec::new();
        };
        let same_sort = self.tree.nics.iter().filter(|other| other.is_fabric_nic() == is_fabric);
        let pairings =
            pair_gpus(&self.tree, &same_sort.map(|other| other.address).collect::<Vec<_>>());
        let users =
            self.tree.gpus.iter().zip(pairings).filter(|(_, pairing)| pairing.nics.contains(&nic));
        users.map(|(gpu, _)| gpu.address).collect()
    }

    /// The machine's product name, if its firmware gives one.
    pub fn machine(&self) -> Option<&str> {
        self.tree.product.as_deref()
    }

    /// The AMD and NVIDIA GPUs, in order of address.
    pub fn gpus(&self) -> &[Gpu] {
        &self.gpus
    }

    /// The network adapters of every kind, in order of address.
    pub fn nics(&self) -> &[Nic] {
        &self.nics
    }

    /// The NUMA nodes, in order of OS index.
    pub fn numa_nodes(&self) -> &[NumaNode] {
        &self.numa_nodes
    }

    /// What the topology lacks, and what was done about it.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn warnings(tree: &Tree, gpus: &[Gpu]) -> Vec<String> {
    let any_paired_by = |reason| gpus.iter().any(|gpu| gpu.reason == reason);
    let mut warnings = Vec::new();
    if !tree.has_pci {
        warnings.push(
            "the topology has no I/O objects, so all NICs serve all memory; \
             if the machine has PCI devices, export it with `lstopo --whole-io node.xml`",
        );
    }
    if any_paired_by(Reason::Ex235aWiring) {
        warnings.push(
            "the topology lacks the locality of some devices; \
             they were paired by the known wiring of the HPE Cray EX235a blade",
        );
    }
    if any_paired_by(Reason::Balanced) {
        warnings.push(
            "the topology lacks the locality of some devices, so ties were balanced across the NICs; \
             an export from a node that shows its locality gives the true pairing",
        );
    }
    warnings.into_iter().map(String::from).collect()
}
