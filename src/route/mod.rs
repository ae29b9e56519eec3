//! What never changes once it is made: the lanes to a peer, the keys of a region, and the parts of a plan.

mod legs;
mod pairing;
mod peer_info;
mod region;

pub(crate) use legs::{Leg, SizeClass, Stretch};
pub(crate) use pairing::{Lane, pair_rails};
pub(crate) use peer_info::{Mode, PeerInfo, Route, Ways};
pub(crate) use region::Registered;
