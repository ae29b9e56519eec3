//! What both planes read and neither changes: the lanes to a peer, regions, and planned transfers.

mod contact;
mod job;
mod meter;
mod pairing;
mod region;

pub(crate) use contact::{Contact, Mode, Route};
pub(crate) use job::{Heft, Job, JobBuilder, Joint, Stretch};
pub use meter::Estimate;
pub(crate) use pairing::{Lane, pair_rails};
pub(crate) use region::{LocalRegion, PeerRegion};
