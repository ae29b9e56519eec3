//! The protocol between engines, as one state machine that is given its rails and the time.
//!
//! An engine is an initiator towards its peers (`peer`) and a target towards its visitors
//! (`target`). The two halves share nothing but the rails, so a target need not know who reads it.
//! An initiator recovers from every fault in the same way: it closes its links to the peer, starts
//! a new epoch, and replays what did not complete once the target has answered in that epoch.

mod contact;
mod counters;
mod inbox;
mod io;
mod job;
mod meter;
mod node;
mod peer;
mod region;
#[cfg(any(test, fuzzing))]
pub(crate) mod simulation;
mod staging;
mod target;

pub(crate) use contact::Contact;
pub use counters::Counters;
pub(crate) use inbox::Inbox;
pub use inbox::Notification;
pub(crate) use io::Identity;
pub(crate) use job::{Job, JobBuilder, Joint};
pub use meter::Estimate;
pub(crate) use node::Node;
pub(crate) use region::{LocalRegion, PeerRegion};
