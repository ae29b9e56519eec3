//! The crate through its public API, on exports that the tests generate.

mod devices;
mod loading;
mod pairing;
mod synthetic;

use slingrail_topology::{Error, PciAddress, Topology};

fn read(contents: impl AsRef<[u8]>) -> Result<Topology, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    Topology::from_xml_file(file.path())
}

fn load(machine: &synthetic::Machine) -> Topology {
    read(machine.xml()).unwrap()
}

fn bus(number: u8) -> PciAddress {
    PciAddress::new(0, number, 0, 0)
}

fn buses<const N: usize>(numbers: [u8; N]) -> [PciAddress; N] {
    numbers.map(bus)
}
