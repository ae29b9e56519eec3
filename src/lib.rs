//! One-sided RDMA for GPU and host memory over libfabric.

#[allow(dead_code, unused_imports)] // Until the engine uses it.
mod device;
mod memory;
mod sys;
pub mod vmm;

pub use device::{Device, DeviceBuffer, DeviceError, Runtime, RuntimeInfo};
pub use memory::Memory;
pub use slingrail_topology as topology;
