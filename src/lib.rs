//! One-sided RDMA for GPU and host memory over libfabric.
//!
//! An [`Engine`] registers memory and exports metadata, which reaches its peers by whatever channel
//! the application has. A peer that has loaded it can then read and write that memory, and send
//! notifications. Here one engine is its own peer:
//!
//! ```
//! use std::sync::Arc;
//! use slingrail::{Descriptor, Engine, HostBuffer, Operation, Settings};
//!
//! let mut settings = Settings::default();
//! settings.set("provider", "shm")?; // Only this host. Leave it out to use the network too.
//! let engine = Engine::new("prefill", settings)?;
//! let (source, target) = (Arc::new(HostBuffer::new(4096)?), Arc::new(HostBuffer::new(4096)?));
//! source.write(0, b"keys and values")?;
//! let (local, exposed) = (engine.register(source)?, engine.register(target.clone())?);
//!
//! let peer = engine.add_peer(&engine.metadata())?;
//! let remote = peer.load_region(&exposed.metadata())?;
//! let piece = Descriptor { local: &local, local_offset: 0, remote: &remote, remote_offset: 100, len: 15 };
//! let transfer = peer.prepare(Operation::Write, [piece])?;
//! transfer.post(Some(b"request 7"))?;
//! transfer.wait()?;
//!
//! let mut landed = [0; 15];
//! target.read(100, &mut landed)?;
//! assert_eq!(&landed, b"keys and values");
//! assert_eq!(engine.notifications()[0].message, b"request 7");
//! # Ok::<(), slingrail::Error>(())
//! ```

mod addresses;
mod control;
mod device;
pub mod diagnostics;
mod engine;
mod error;
mod fabric;
#[cfg(feature = "plugin")]
mod nixl;
mod plan;
mod progress;
mod rail;
mod request;
mod route;
mod settings;
#[cfg(any(test, fuzzing))]
mod simulation;
mod status;
mod sys;
pub mod tensor;
pub mod vmm;
pub mod weights;
mod wire;
mod worker;

pub use device::{Device, DeviceBuffer, DeviceError, Memory, Runtime, RuntimeInfo};
pub use engine::{
    Descriptor, Engine, Heap, HostBuffer, Path, Peer, RailInfo, Region, RemoteRegion, Repeat, Slot,
    Transfer, wait_all,
};
pub use error::{Error, Result};
pub use plan::{Operation, Pattern};
pub use request::{Estimate, Notification};
pub use settings::{GpuPath, Overflow, Settings, TrafficClass};
#[cfg(fuzzing)]
pub use simulation::fuzz;
pub use slingrail_topology as topology;
pub use status::Counters;
