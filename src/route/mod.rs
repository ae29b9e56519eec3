//! What both planes read and neither changes: the lanes to a peer, regions, and planned transfers.

mod bounce_pool;
mod job;
mod mapped;
mod meter;
mod pairing;
mod peer_info;
mod region;

pub(crate) use bounce_pool::{BounceMemory, BouncePool, BounceSlot, OnRenewed, Side, Vacancy};
pub(crate) use job::{Job, JobBuilder, Leg, SizeClass, Stretch};
pub(crate) use mapped::{MappedStretch, Resident};
pub use meter::Estimate;
pub(crate) use meter::Meter;
pub(crate) use pairing::{Lane, pair_rails};
pub(crate) use peer_info::{Mode, PeerInfo, Route};
pub(crate) use region::{LocalRegion, PeerRegion};
