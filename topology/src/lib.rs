//! Pairs GPUs and NUMA nodes with their nearest NICs.
//!
//! A [`Topology`] comes from hwloc, live or from an XML export, and is plain data from then on.
//! Devices are known by [`PciAddress`] only, since their names and indexes differ between libraries.
//!
//! ```
//! let topology = slingrail_topology::Topology::discover()?;
//! for gpu in topology.gpus() {
//!     println!("{} uses {:?}: {}", gpu.pci_bus_id, gpu.nics, gpu.reason);
//! }
//! # Ok::<(), slingrail_topology::Error>(())
//! ```

#![forbid(unsafe_code)]

mod address;
mod classify;
mod error;
mod ex235a;
mod hwloc;
mod model;
mod pairing;
pub mod text;
mod topology;
mod tree;
mod xml;

pub use address::PciAddress;
pub use error::Error;
pub use model::{Gpu, Nic, NicKind, NumaNode, Reason};
pub use topology::Topology;
