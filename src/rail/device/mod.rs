//! The device rail: an initiator maps the GPU memory of a peer on its host, and its own GPU moves it.
//!
//! It has no links of its own, since the host rail tells whether the peer lives. Beside that, each
//! importer has a socket to the exporter, over which it asks for a chunk when it first needs it.
//!
//! A GPU checks no keys and cannot be stopped. So an importer writes down each launch's ticket where
//! the exporter sees it, and only then checks that nothing has been revoked. The exporter revokes
//! first, and then waits until the importer's GPU has written those tickets to a page that it sees
//! too. That takes nothing from the importer's threads, which may be suspended.

mod exporter;
mod importer;
mod initiator;
mod link;
mod opener;
mod pages;

pub(crate) use exporter::Exporter;
pub(crate) use importer::Importer;
pub(crate) use link::{Link, Lookup, Mapping, Obstacle};

const SOCKET: &str = "-gpu";
