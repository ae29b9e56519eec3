//! Owning handles over libfabric's objects, and the table of how providers differ.
//!
//! A child holds an `Arc` of its parents, so objects close in the order that providers demand.
//! Domains are opened with `FI_THREAD_SAFE`, so that other threads can register memory and close an
//! endpoint while a worker posts.

/// Calls `$operation` in one of a libfabric object's tables, as the C headers' inline functions do.
macro_rules! call {
    ($table:expr, $operation:ident($($argument:expr),* $(,)?)) => {
        match (*$table).$operation {
            Some(function) => function($($argument),*) as isize,
            None => -(libc::ENOSYS as isize),
        }
    };
}

mod connector;
pub(crate) mod cxi;
mod domain;
mod endpoint;
mod handle;
mod info;
mod inherited_monitor;
mod listener;
pub(crate) mod listing;
mod memory;
pub(crate) mod monitor;
mod profile;
mod queue;
pub(crate) mod startup;
pub(crate) mod traffic_class;
pub(crate) mod unlisted;

pub(crate) use connector::Connector;
pub(crate) use domain::{AddressVector, Domain};
pub(crate) use endpoint::{Context, Endpoint, MAX_IOV, Opcode, Request};
pub(crate) use handle::{FabricError, NIC_IS_FULL};
pub(crate) use info::Info;
pub(crate) use listener::{ConnectionRequest, Listener};
pub(crate) use memory::{Access, MemoryRange, MemoryRegion};
pub(crate) use profile::{HOST, Profile, SHM, Tuning};
pub(crate) use queue::{Completion, CompletionQueue, Connection, Failure};
