//! What changes while transfers run, and is shared by callers, workers and the control plane.

#![forbid(unsafe_code)]

mod bounce_pool;
mod builder;
mod clock;
mod fast_path;
mod in_flight;
mod inbox;
mod job;
mod messages;
mod meter;
mod peer;
mod region;
mod routes;

pub(crate) use bounce_pool::{BounceMemory, BouncePool, BounceSlot, OnRenewed, Side, Vacancy};
pub(crate) use builder::JobBuilder;
pub(crate) use clock::Clock;
pub(crate) use fast_path::{EXPRESS_LOAD, FastRequest};
pub use inbox::Notification;
pub(crate) use inbox::{Inbox, cost};
pub(crate) use job::Job;
pub(crate) use messages::*;
pub use meter::Estimate;
pub(crate) use meter::Meter;
pub(crate) use peer::{LoadedPeer, PeerState};
pub(crate) use region::{LocalRegion, PeerRegion};
pub(crate) use routes::PublishedRoutes;

/// `tests/loom` compiles `in_flight` and `routes` with loom's in their place.
mod primitives {
    pub use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
}
