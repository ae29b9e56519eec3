//! What changes while a transfer runs, and the messages about it.

mod clock;
mod messages;

pub(crate) use clock::Clock;
pub(crate) use messages::*;
