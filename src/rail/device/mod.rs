//! The device rail: an initiator maps the GPU memory of a peer on its host, and its own GPU moves it.
//!
//! The rail has no links of its own, since the host rail detects a peer's death. Each importer has
//! a socket to the exporter, over which it requests a chunk on first use.
//!
//! A GPU checks no rkeys and cannot be stopped. So an importer publishes each launch's ticket in
//! the revocation page, and only then checks that nothing has been revoked. The exporter revokes
//! first, and then waits until the importer's GPU has written those tickets to the fence page. This
//! needs nothing from the importer's threads, which may be suspended.

mod exporter;
mod importer;
mod initiator;
mod link;
mod opener;
mod pages;

pub(crate) use exporter::Exporter;
pub(crate) use importer::Importer;
pub(crate) use link::{Link, Lookup, MapError, Mapping};

const SOCKET: &str = "-gpu";
