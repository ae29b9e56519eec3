//! What both planes read and neither changes: the lanes to a peer, regions, and planned transfers.

mod contact;
mod depot;
mod job;
mod mapped;
mod meter;
mod pairing;
mod region;

pub(crate) use contact::{Contact, Mode, Route};
pub(crate) use depot::{Depot, DepotMemory, DepotSlot, OnRenewed, Side, Vacancy};
pub(crate) use job::{Heft, Job, JobBuilder, Leg, Stretch};
pub(crate) use mapped::{MappedStretch, Resident};
pub use meter::Estimate;
pub(crate) use meter::Meter;
pub(crate) use pairing::{Lane, pair_rails};
pub(crate) use region::{LocalRegion, PeerRegion};
