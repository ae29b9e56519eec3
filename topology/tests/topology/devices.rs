//! Telling GPUs and NICs from what looks like them.

use slingrail_topology::{NicKind, PciAddress};

use crate::synthetic::{
    CASSINI, MANAGEMENT_PORT, MI250X, Machine, device, host_bridge, on_bus, switch,
};
use crate::{bus, buses, load};

fn gpus_among(devices: &[String]) -> Vec<PciAddress> {
    load(&Machine::new(&[host_bridge(devices)])).gpus().iter().map(|gpu| gpu.pci_bus_id).collect()
}

#[test]
fn gpus_of_every_class_and_both_vendors_are_found_in_bus_order() {
    let gpus = [
        on_bus(5, "1200 [1002:74a0]"),
        on_bus(4, MI250X),
        on_bus(3, "0300 [1002:66a1]"),
        on_bus(2, "0302 [10de:1db1]"),
        on_bus(1, "0300 [10de:1b81]"),
    ];
    assert_eq!(gpus_among(&gpus), buses([1, 2, 3, 4, 5]));
}

#[test]
fn consoles_bridges_and_audio_functions_are_not_gpus() {
    let devices = [
        device("0000:01:00.0", "0300 [1a03:2000]", &["card0"]),
        on_bus(2, "0300 [1002:515e]"),
        on_bus(3, "0300 [102b:0536]"),
        on_bus(4, "0680 [10de:22a3]"),
        on_bus(5, "0403 [1002:ab20]"),
        switch(&[switch(&[on_bus(6, "0380 [1002:66a1]")])]),
    ];
    assert_eq!(gpus_among(&devices), [bus(6)]);
}

#[test]
fn a_gpu_is_one_function_however_many_os_devices_it_has() {
    let partitioned = device("0000:02:00.0", "1200 [1002:74a0]", &["rsmi0", "rsmi1", "opencl0d0"]);
    assert_eq!(gpus_among(&[on_bus(1, MI250X), partitioned]), buses([1, 2]));
}

#[test]
fn nics_are_known_by_their_ids_and_not_their_names() {
    let cases = [
        (CASSINI, "eth0", NicKind::Cassini),
        ("0200 [1590:0371]", "hsi1", NicKind::Cassini),
        ("0200 [1590:0372]", "hsn1v0", NicKind::Cassini),
        (MANAGEMENT_PORT, "hsn0", NicKind::Ethernet),
        ("0207 [15b3:101b]", "hsi0", NicKind::InfiniBand),
        ("0c06 [15b3:6746]", "eth2", NicKind::InfiniBand),
        ("0200 [15b3:1017]", "mlx5_0", NicKind::Ethernet),
        ("0200 [1d0f:efa1]", "rdmap0", NicKind::Efa),
        ("0200 [1d0f:ec20]", "ens5", NicKind::Ethernet),
        ("0280 [8086:24fb]", "wlp5s0", NicKind::Other),
    ];
    for (ids, name, kind) in cases {
        let topology = load(&Machine::new(&[host_bridge(&[
            device("0000:01:00.0", ids, &[name]),
            on_bus(2, MI250X),
        ])]));
        assert_eq!(topology.nics()[0].kind, kind, "{ids}");
        assert_eq!(topology.gpus()[0].nics.len(), usize::from(kind.is_fabric()), "{ids}");
    }
}

#[test]
fn addresses_read_every_usual_spelling_and_write_one() {
    for text in ["0000:c1:00.0", "0000:C1:00.0", "00000000:C1:00.0", "c1:00.0", " 0:c1:0.0\n"] {
        assert_eq!(text.parse::<PciAddress>().unwrap(), bus(0xc1), "{text}");
    }
    for text in
        ["", "c1", "0000:c1:00", "0000:1c1:00.0", "0:0:c1:00.0", "+0:c1:00.0", "0000:g1:00.0"]
    {
        assert!(text.parse::<PciAddress>().is_err(), "{text}");
    }
    let address = PciAddress::new(0x35, 3, 0x1f, 7);
    assert_eq!(serde_json::to_value(address).unwrap(), "0035:03:1f.7");
    assert_eq!(serde_json::from_str::<PciAddress>("\"0035:03:1f.7\"").unwrap(), address);
}
