//! Writes hwloc exports of imaginary machines.

use std::ops::Range;

pub const MI250X: &str = "0380 [1002:7408]";
pub const CASSINI: &str = "0200 [17db:0501]";
pub const MANAGEMENT_PORT: &str = "0200 [8086:1537]";

/// A PCI function with `ids` like `0200 [17db:0501]`, and the OS devices that it has.
pub fn device(address: &str, ids: &str, os_names: &[&str]) -> String {
    let os_device = |name| format!("<object type=\"OSDev\" name=\"{name}\" osdev_type=\"1\"/>\n");
    format!(
        "<object type=\"PCIDev\" pci_busid=\"{address}\" pci_type=\"{ids} [0000:0000] 00\" pci_link_speed=\"0.000000\">\n{}</object>\n",
        os_names.iter().map(os_device).collect::<String>()
    )
}

/// The only function on a bus of domain 0.
pub fn on_bus(bus: u8, ids: &str) -> String {
    device(&format!("0000:{bus:02x}:00.0"), ids, &[])
}

pub fn host_bridge(children: &[String]) -> String {
    format!(
        "<object type=\"Bridge\" bridge_type=\"0-1\" depth=\"0\" bridge_pci=\"0000:[00-ff]\">\n{}</object>\n",
        children.concat()
    )
}

/// A PCI bridge made by AMD's GPU division, as sit above a Vega 20.
pub fn switch(children: &[String]) -> String {
    format!(
        "<object type=\"Bridge\" bridge_type=\"1-1\" depth=\"1\" bridge_pci=\"0000:[00-ff]\" pci_busid=\"0000:00:01.0\" pci_type=\"0604 [1002:14a0] [0000:0000] 00\">\n{}</object>\n",
        children.concat()
    )
}

/// A machine whose n-th NUMA node has the CPUs 2n and 2n + 1.
pub struct Machine {
    pub product: &'static str,
    /// Each node's OS index and I/O objects.
    pub nodes: Vec<(u32, String)>,
    pub nodes_per_package: usize,
    /// I/O objects that hang on the machine as a whole.
    pub unplaced: String,
}

impl Machine {
    /// One package, with a NUMA node for each entry of `io`.
    pub fn new(io: &[String]) -> Self {
        Self {
            product: "Imaginary",
            nodes: (0..).zip(io.iter().cloned()).collect(),
            nodes_per_package: io.len(),
            unplaced: String::new(),
        }
    }

    /// The MI250X blade, with a management port on the host bridge of GPU d1.
    pub fn ex235a() -> Self {
        let mut io = [0xd1, 0xc9, 0xd9, 0xc1].map(|bus| module(bus, MI250X));
        io[0] = io[0].replacen(
            "</object>\n",
            &format!("</object>\n{}", on_bus(0xd2, MANAGEMENT_PORT)),
            1,
        );
        Self { product: "HPE CRAY EX235A", ..Self::new(&io) }
    }

    pub fn without_locality(mut self) -> Self {
        self.unplaced = self.nodes.iter_mut().map(|(_, io)| std::mem::take(io)).collect();
        self
    }

    pub fn xml(&self) -> String {
        self.export("<topology version=\"2.0\">", |sets, numa_node, contents| {
            format!("<object type=\"Group\" {sets}>\n{numa_node}</object>\n{contents}</object>\n")
        })
    }

    /// Format 1 has no version, and nests objects inside their NUMA node.
    pub fn xml_format_1(&self) -> String {
        self.export("<topology>", |_, numa_node, contents| {
            format!("{numa_node}{contents}</object>\n")
        })
    }

    fn export(&self, root: &str, domain: fn(&str, &str, &str) -> String) -> String {
        let mut xml = format!(
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<!DOCTYPE topology SYSTEM \"hwloc2.dtd\">\n{root}\n\
             <object type=\"Machine\" os_index=\"0\" {}>\n\
             <info name=\"DMIProductName\" value=\"{product}\"/>\n<info name=\"DMIBoardName\" value=\"{product}\"/>\n",
            self.sets(0..self.nodes.len() * 2),
            product = self.product,
        );
        for (package, nodes) in self.nodes.chunks(self.nodes_per_package).enumerate() {
            let first = package * self.nodes_per_package;
            xml += &format!(
                "<object type=\"Package\" os_index=\"{package}\" {}>\n",
                self.sets(first * 2..(first + nodes.len()) * 2)
            );
            for (position, (os_index, io)) in (first..).zip(nodes) {
                let cpus = position * 2..position * 2 + 2;
                let sets = self.sets(cpus.clone());
                let pu = |cpu| {
                    format!(
                        "<object type=\"PU\" os_index=\"{cpu}\" {}/>\n",
                        self.sets(cpu..cpu + 1)
                    )
                };
                let numa_node =
                    format!("<object type=\"NUMANode\" os_index=\"{os_index}\" {sets}>\n");
                xml += &domain(&sets, &numa_node, &(cpus.map(pu).collect::<String>() + io));
            }
            xml += "</object>\n";
        }
        xml + &self.unplaced + "</object>\n</topology>\n"
    }

    fn sets(&self, cpus: Range<usize>) -> String {
        let nodes = cpus.clone().fold(0u32, |set, cpu| set | 1 << self.nodes[cpu / 2].0);
        let cpus = cpus.fold(0u32, |set, cpu| set | 1 << cpu);
        format!(
            "cpuset=\"{cpus:#010x}\" complete_cpuset=\"{cpus:#010x}\" nodeset=\"{nodes:#010x}\" complete_nodeset=\"{nodes:#010x}\""
        )
    }
}

/// Two GPUs and a NIC, of which only the second GPU shares the NIC's host bridge.
pub fn module(first_bus: u8, gpu: &str) -> String {
    host_bridge(&[on_bus(first_bus, gpu)])
        + &host_bridge(&[on_bus(first_bus + 4, CASSINI), on_bus(first_bus + 5, gpu)])
}
