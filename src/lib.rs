//! One-sided RDMA for GPU and host memory over libfabric.

mod memory;

pub use memory::Memory;
pub use slingrail_topology as topology;
