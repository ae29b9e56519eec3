//! The device rail: an initiator maps the GPU memory of a peer on its host, and its own GPU moves it.
//!
//! The rail has no links of its own, since the host rail detects a peer's death. So the host rail holds
//! a [`Launcher`] for each GPU, and passes `Rail::post_mapped` and `Rail::poll` on to it. Each importer
//! has a socket to the exporter, over which it requests a chunk on first use.
//!
//! A GPU checks no rkeys and cannot be stopped. So an importer publishes each launch's ticket in
//! the revocation page, and only then checks that nothing has been revoked. The exporter revokes
//! first, and then waits until the importer's GPU has written those tickets to the fence page. This
//! needs nothing from the importer's threads, which may be suspended.

mod exporter;
mod importer;
mod initiator;
mod launcher;
mod link;
mod opener;
mod operation;
mod pages;
mod stall_timer;
mod table;

pub(crate) use exporter::Exporter;
pub(crate) use importer::Importer;
pub(crate) use launcher::Launcher;
pub(crate) use operation::{Mapped, MappedLeg, MappedStretch, NotPosted};
pub(crate) use stall_timer::StallTimer;

const SOCKET: &str = "-gpu";
