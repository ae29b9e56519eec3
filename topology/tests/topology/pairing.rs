//! Which NICs each GPU and NUMA node gets.

use slingrail_topology::{PciAddress, Reason, Topology};

use crate::synthetic::{
    CASSINI, MANAGEMENT_PORT, MI250X, Machine, device, host_bridge, module, on_bus, switch,
};
use crate::{bus, buses, load};

const A100: &str = "0302 [10de:20b0]";
const BLADE_NICS: [u8; 4] = [0xc5, 0xcd, 0xd5, 0xdd];

fn nics_of_gpus(topology: &Topology) -> Vec<Vec<PciAddress>> {
    topology.gpus().iter().map(|gpu| gpu.nics.clone()).collect()
}

fn reasons(topology: &Topology) -> Vec<Reason> {
    topology.gpus().iter().map(|gpu| gpu.reason).collect()
}

fn alone(bus: u8, ids: &str) -> String {
    host_bridge(&[on_bus(bus, ids)])
}

fn assert_blade_wiring(topology: &Topology) {
    let nics = buses(BLADE_NICS);
    assert_eq!(nics_of_gpus(topology), nics.map(|nic| [[nic], [nic]]).concat());
    assert_eq!(topology.nics_near_gpu(bus(0xc9), &nics), [bus(0xcd)]);
    assert_eq!(topology.gpus_near_nic(bus(0xd5)), buses([0xd1, 0xd6]));
    for (nic, node) in nics.into_iter().zip([3, 1, 0, 2]) {
        assert_eq!(topology.nics_near_numa_node(node, &nics), [nic]);
        assert_eq!(topology.cpus_near(nic), [2 * node as usize, 2 * node as usize + 1]);
    }
}

#[test]
fn both_gpus_of_a_module_use_its_nic_and_not_the_management_port() {
    let topology = load(&Machine::ex235a());
    assert_blade_wiring(&topology);
    assert_eq!(reasons(&topology), [Reason::SameNumaNode, Reason::SameHostBridge].repeat(4));
    assert!(topology.warnings().is_empty());
}

#[test]
fn an_ex235a_without_locality_is_paired_by_its_wiring() {
    for product in ["HPE CRAY EX235A", "scrubbed"] {
        let topology = load(&Machine { product, ..Machine::ex235a().without_locality() });
        assert_blade_wiring(&topology);
        assert_eq!(reasons(&topology), [Reason::Ex235aWiring, Reason::SameHostBridge].repeat(4));
        assert!(matches!(topology.warnings(), [warning] if warning.contains("EX235a")));
    }
}

#[test]
fn an_ex235a_with_one_numa_node_is_paired_by_its_wiring() {
    let topology = load(&Machine::new(&[Machine::ex235a().without_locality().unplaced]));
    assert_eq!(nics_of_gpus(&topology), buses(BLADE_NICS).map(|nic| [[nic], [nic]]).concat());
}

#[test]
fn another_machine_without_locality_is_balanced() {
    for (first_buses, gpu) in [([0x11, 0x21], MI250X), ([0xc1, 0xc9], A100)] {
        let topology =
            load(&Machine::new(&first_buses.map(|bus| module(bus, gpu))).without_locality());
        let [first, second] = buses(first_buses.map(|bus| bus + 4));
        assert_eq!(nics_of_gpus(&topology), [[first], [first], [second], [second]]);
        assert_eq!(reasons(&topology), [Reason::Balanced, Reason::SameHostBridge].repeat(2));
        assert!(matches!(topology.warnings(), [warning] if warning.contains("balanced")));
        assert_eq!(topology.nics_near_numa_node(0, &[first, second]), [first, second]);
        assert!(topology.cpus_near(first).is_empty());
    }
}

#[test]
fn balancing_is_even_and_leaves_no_gpu_or_nic_idle() {
    for (gpus, nics) in (1..=8).flat_map(|gpus| (1..=8).map(move |nics| (gpus, nics))) {
        let io = [
            (0..gpus).map(|n| alone(0x10 + n, A100)).collect(),
            (0..nics).map(|n| alone(0x20 + n, CASSINI)).collect(),
        ];
        let topology = load(&Machine::new(&io).without_locality());
        let per_gpu: Vec<_> = topology.gpus().iter().map(|gpu| gpu.nics.len()).collect();
        let per_nic: Vec<_> =
            (0..nics).map(|n| topology.gpus_near_nic(bus(0x20 + n)).len()).collect();
        for counts in [per_gpu, per_nic] {
            let (least, most) = (counts.iter().min().unwrap(), counts.iter().max().unwrap());
            assert!(*least >= 1 && most - least <= 1, "{gpus} GPUs, {nics} NICs: {counts:?}");
        }
    }
}

#[test]
fn the_pci_domain_tells_devices_apart() {
    let apu = |domain: u32| {
        host_bridge(&[
            device(&format!("{domain:04x}:01:00.0"), CASSINI, &[]),
            device(&format!("{domain:04x}:02:00.0"), "1200 [1002:74a0]", &[]),
        ])
    };
    let domains = [0, 1, 2, 0x35];
    let topology = load(&Machine { nodes_per_package: 1, ..Machine::new(&domains.map(apu)) });
    let nics = domains.map(|domain| PciAddress::new(domain, 1, 0, 0));
    assert_eq!(nics_of_gpus(&topology), nics.map(|nic| [nic]));
    let partition = PciAddress::new(2, 2, 0, 5);
    assert_eq!(topology.nics_near_gpu(partition, &nics), [nics[2]]);
}

#[test]
fn the_deepest_shared_ancestor_wins_whatever_the_bus_numbers() {
    let below_switch = switch(&[switch(&[on_bus(0x10, A100)]), switch(&[on_bus(0x90, CASSINI)])]);
    let io = [
        host_bridge(&[below_switch, on_bus(0x11, CASSINI)]),
        alone(0x20, A100),
        alone(0x30, A100),
        String::new(),
    ];
    let topology = load(&Machine { nodes_per_package: 2, ..Machine::new(&io) });
    let both = buses([0x11, 0x90]).to_vec();
    assert_eq!(nics_of_gpus(&topology), [vec![bus(0x90)], both.clone(), both]);
    assert_eq!(
        reasons(&topology),
        [Reason::SamePcieSwitch, Reason::SamePackage, Reason::OtherPackage]
    );
    assert!(topology.warnings().is_empty());
}

#[test]
fn true_ties_stay_and_numa_nodes_go_by_os_index() {
    let socket = |first: u8| {
        alone(first, A100) + &host_bridge(&[on_bus(first + 1, CASSINI), on_bus(first + 2, CASSINI)])
    };
    let topology = load(&Machine {
        nodes: vec![(8, socket(0x10)), (0, socket(0x20))],
        nodes_per_package: 1,
        ..Machine::new(&[])
    });
    let nics = buses([0x11, 0x12, 0x21, 0x22]);
    assert_eq!(nics_of_gpus(&topology), [&nics[..2], &nics[2..]]);
    assert_eq!(topology.nics_near_numa_node(8, &nics), nics[..2]);
    assert_eq!(topology.nics_near_numa_node(0, &nics), nics[2..]);
    assert_eq!(topology.nics_near_numa_node(1, &nics), nics);
    assert_eq!(topology.cpus_near(nics[0]), [0, 1]);
}

#[test]
fn only_usable_nics_are_chosen() {
    let topology = load(&Machine::ex235a());
    let near = |usable: &[PciAddress]| topology.nics_near_gpu(bus(0xc1), usable);
    assert_eq!(near(&buses([0xdd, 0xcd])), buses([0xdd, 0xcd]));
    assert_eq!(near(&buses([0x77, 0xc5])), [bus(0xc5)]);
    assert_eq!(near(&buses([0x77, 0x78])), buses([0x77, 0x78]));
    assert_eq!(near(&[]), []);
    assert_eq!(topology.nics_near_gpu(bus(0x99), &buses(BLADE_NICS)), buses(BLADE_NICS));

    let repaired = load(&Machine::ex235a().without_locality());
    assert_eq!(repaired.nics_near_gpu(bus(0xc1), &buses([0xdd, 0xcd])), buses([0xdd, 0xcd]));
}

#[test]
fn ethernet_adapters_are_paired_when_they_are_the_usable_ones() {
    let topology = load(&Machine::new(
        &[0x10, 0x20].map(|bus| alone(bus, A100) + &alone(bus + 1, MANAGEMENT_PORT)),
    ));
    assert_eq!(reasons(&topology), [Reason::NoNic; 2]);
    assert_eq!(topology.nics_near_gpu(bus(0x20), &buses([0x11, 0x21])), [bus(0x21)]);
    assert_eq!(topology.gpus_near_nic(bus(0x21)), [bus(0x20)]);
}

#[test]
fn without_io_objects_all_nics_serve_all_memory() {
    let topology = load(&Machine::new(&[String::new(), String::new()]));
    let nics = buses(BLADE_NICS);
    assert_eq!(topology.nics_near_gpu(bus(0xc1), &nics), nics);
    assert_eq!(topology.nics_near_numa_node(1, &nics), nics);
    assert!(topology.cpus_near(nics[0]).is_empty() && topology.gpus_near_nic(nics[0]).is_empty());
    assert!(matches!(topology.warnings(), [warning] if warning.contains("no I/O objects")));
}

#[test]
fn a_nic_with_a_far_slower_pcie_link_than_the_others_is_not_paired() {
    let linked = |bus, ids, speed| on_bus(bus, ids).replace("0.000000", speed);
    let (efa, connectx) = ("0200 [1d0f:efa3]", "0207 [15b3:1021]");
    // As on AWS's p6-b200, where two ConnectX-7 functions manage the NVLink switches.
    let topology = load(&Machine::new(&[host_bridge(&[switch(&[
        linked(0x71, efa, "63.015385"),
        linked(0x72, efa, "31.507692"),
        linked(0x73, connectx, "3.938462"),
        linked(0x74, connectx, "3.938462"),
        on_bus(0x75, A100),
        on_bus(0x76, efa),
    ])])]));
    assert_eq!(nics_of_gpus(&topology), [buses([0x71, 0x72, 0x76])]);
    assert_eq!(topology.numa_nodes()[0].nics, buses([0x71, 0x72, 0x76]));
    assert!(topology.gpus_near_nic(bus(0x73)).is_empty());
    let slow = buses([0x73, 0x74]);
    assert_eq!(topology.nics_near_gpu(bus(0x75), &slow), slow);
}
