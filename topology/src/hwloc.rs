//! Runs hwloc and copies its answer into a plain tree. No other module touches hwloc.

use std::collections::{BTreeSet, HashMap};
use std::ffi::CStr;
use std::path::Path;

use hwlocality::Topology;
use hwlocality::object::attributes::{ObjectAttributes, PCIDeviceAttributes};
use hwlocality::object::{TopologyObject, types::ObjectType};
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};

use crate::classify::Ids;
use crate::text::printable;
use crate::tree::{Ancestor, Device, Memory, Tree};
use crate::xml::Export;
use crate::{Error, PciAddress, Reason};

/// `x86` binds the thread to each CPU in turn. The others start GPU runtimes or open X displays.
const INTRUSIVE_COMPONENTS: [&str; 7] =
    ["x86", "cuda", "nvml", "rsmi", "opencl", "levelzero", "gl"];

pub(crate) fn discover() -> Result<Tree, Error> {
    let mut builder = TopologyBuilder::new();
    for component in INTRUSIVE_COMPONENTS {
        // Naming a component that this hwloc lacks consumes the builder, so try a spare one first.
        if TopologyBuilder::new().without_component(component).is_ok() {
            builder = builder
                .without_component(component)
                .map_err(|error| Error::Discovery(error.to_string()))?;
        }
    }
    load(builder).map_err(|error| Error::Discovery(error.to_string()))
}

pub(crate) fn import(path: &Path) -> Result<Tree, Error> {
    let export = Export::read(path)?;
    let builder = TopologyBuilder::new().from_xml(&export.xml).ok();
    builder.and_then(|builder| load(builder).ok()).ok_or_else(|| match export.recent_format() {
        Some(version) => Error::UnsupportedFormat { path: path.into(), version: version.into() },
        None => Error::Damaged {
            path: path.into(),
            reason: "hwloc refuses its objects (HWLOC_XML_VERBOSE=1 shows why)".into(),
        },
    })
}

fn load(builder: TopologyBuilder) -> Result<Tree, Box<dyn std::error::Error>> {
    let topology = builder
        // A job confined to a few cores still needs to know where every device is.
        .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
        // hwloc's filter for important devices leaves out accelerators in older releases.
        .with_io_type_filter(TypeFilter::KeepAll)?
        .build()?;
    Ok(Copier::new(&topology).tree())
}

struct Copier<'a> {
    topology: &'a Topology,
    /// Unique ids for ancestors. hwloc's own ids come from the file, which may repeat them.
    ids: HashMap<*const TopologyObject, usize>,
}

impl<'a> Copier<'a> {
    fn new(topology: &'a Topology) -> Self {
        Self { topology, ids: HashMap::new() }
    }

    fn tree(mut self) -> Tree {
        let root = self.topology.root_object();
        let mut tree = Tree {
            product: text(root.info("DMIProductName")),
            nearness: self.nearness(root),
            has_pci: false,
            gpus: Vec::new(),
            nics: Vec::new(),
            memories: self.all(ObjectType::NUMANode).filter_map(|node| self.memory(node)).collect(),
        };
        for object in self.all(ObjectType::PCIDevice) {
            let Some(ObjectAttributes::PCIDevice(pci)) = object.attributes() else {
                continue;
            };
            tree.has_pci = true;
            let ids =
                Ids { class: pci.class_id(), vendor: pci.vendor_id(), device: pci.device_id() };
            if ids.is_gpu() {
                tree.gpus.push(self.device(object, pci, ids));
            } else if ids.nic_kind().is_some() {
                tree.nics.push(self.device(object, pci, ids));
            }
        }
        for devices in [&mut tree.gpus, &mut tree.nics] {
            devices.sort_by_key(|device| device.address);
            devices.dedup_by_key(|device| device.address);
        }
        tree.memories.sort_by_key(|memory| memory.os_index);
        tree
    }

    fn all(&self, kind: ObjectType) -> impl Iterator<Item = &'a TopologyObject> + use<'a> {
        self.topology.objects_with_type(kind)
    }

    fn memory(&mut self, node: &TopologyObject) -> Option<Memory> {
        Some(Memory {
            os_index: node.os_index()?.try_into().ok()?,
            cpus: self.cpus(node),
            ancestors: self.ancestors(node),
        })
    }

    fn device(&mut self, object: &TopologyObject, pci: &PCIDeviceAttributes, ids: Ids) -> Device {
        let host = object.first_non_io_ancestor().unwrap_or(self.topology.root_object());
        let lost_locality = host.parent().is_none() && self.spans_numa_domains(host);
        let mut numa_nodes: Vec<u32> = self
            .numa_nodes(host)
            .filter_map(|node| node.os_index()?.try_into().ok())
            .filter(|_| !lost_locality)
            .collect();
        numa_nodes.sort_unstable();
        Device {
            address: PciAddress::new(
                pci.domain().into(),
                pci.bus_id(),
                pci.bus_device(),
                pci.function(),
            ),
            ids,
            listed_name: text(object.info("PCIDevice")),
            os_names: object.io_children().filter_map(|child| text(child.name())).collect(),
            link_speed: (pci.link_speed() * 1000.0) as u32,
            ancestors: self.ancestors(object),
            numa_nodes,
            lost_locality,
        }
    }

    fn ancestors(&mut self, object: &TopologyObject) -> Vec<Ancestor> {
        let mut ancestors = Vec::new();
        for ancestor in object.ancestors().filter(|ancestor| ancestor.parent().is_some()) {
            let next_id = self.ids.len();
            let id = *self.ids.entry(ancestor).or_insert(next_id);
            ancestors.push(Ancestor { id, nearness: self.nearness(ancestor) });
        }
        ancestors.reverse();
        ancestors
    }

    fn nearness(&self, object: &TopologyObject) -> Reason {
        if object.cpuset().is_none() {
            let below_bridge = object.parent().is_some_and(|parent| parent.cpuset().is_none());
            return if below_bridge { Reason::SamePcieSwitch } else { Reason::SameHostBridge };
        }
        let overlaps = |package: &&TopologyObject| {
            package
                .cpuset()
                .zip(object.cpuset())
                .is_some_and(|(ours, theirs)| ours.intersects(theirs))
        };
        if !self.spans_numa_domains(object) {
            Reason::SameNumaNode
        } else if self.all(ObjectType::Package).filter(overlaps).count() <= 1 {
            Reason::SamePackage
        } else {
            Reason::OtherPackage
        }
    }

    fn numa_nodes(&self, object: &TopologyObject) -> impl Iterator<Item = &'a TopologyObject> {
        self.all(ObjectType::NUMANode).filter(move |node| {
            node.nodeset().zip(object.nodeset()).is_some_and(|(one, all)| all.intersects(one))
        })
    }

    /// NUMA nodes that share their CPUs, as DDR and HBM do, or have none, are not separate domains.
    fn spans_numa_domains(&self, object: &TopologyObject) -> bool {
        let first_cpus = self.numa_nodes(object).filter_map(|node| node.cpuset()?.first_set());
        first_cpus.collect::<BTreeSet<_>>().len() > 1
    }

    /// Lists the CPUs from the PU objects, because a file can give an infinite cpuset.
    fn cpus(&self, object: &TopologyObject) -> Vec<usize> {
        let is_inside =
            |cpu: &&TopologyObject| object.cpuset().is_some_and(|set| cpu.is_inside_cpuset(set));
        let mut cpus: Vec<_> =
            self.all(ObjectType::PU).filter(is_inside).filter_map(|cpu| cpu.os_index()).collect();
        cpus.sort_unstable();
        cpus
    }
}

fn text(raw: Option<&CStr>) -> Option<String> {
    Some(printable(raw?.to_string_lossy().trim())).filter(|text| !text.is_empty())
}
