//! Decides when a target changes its rkeys. No I/O.
//!
//! A lease that its holder never returned can still be used, and a NIC retries RMA long after its
//! initiator has given up. New rkeys stop both at once. Every other initiator then has an operation
//! rejected, probes, and learns the new rkeys from the answer, so this is done only when needed.

use rustc_hash::FxHashSet;

use super::outbox::Outbox;
use crate::rail::RailAttributes;
use crate::request::Command;
use crate::sys::logging;
use crate::wire::Generation;

#[derive(Default)]
pub(super) struct Keys {
    /// Each rail that can change its rkeys, as its worker and its index in that worker.
    rails: Vec<(usize, usize)>,
    /// The generation of the rkeys, which rises as a change begins.
    pub generation: Generation,
    /// How many rails have yet to finish the change.
    awaited: usize,
    /// The regions that the current keys reach under leases that were never returned.
    unreturned: FxHashSet<u64>,
}

impl Keys {
    pub fn new(rails: &[RailAttributes]) -> Self {
        let rails = rails.iter().filter(|rail| rail.profile.changes_keys);
        Self { rails: rails.map(|rail| (rail.worker, rail.place)).collect(), ..Self::default() }
    }

    pub fn are_changing(&self) -> bool {
        self.awaited > 0
    }

    /// Notes leases that were taken from a remote initiator which has the keys of `generation`.
    pub fn on_unreturned(&mut self, generation: Generation, regions: impl Iterator<Item = u64>) {
        if generation == self.generation && !self.rails.is_empty() {
            self.unreturned.extend(regions);
        }
    }

    /// Starts a change of rkeys, unless those of `generation` are already retired.
    pub fn retire(&mut self, generation: Generation, out: &mut Outbox) {
        if generation == self.generation && !self.are_changing() && !self.rails.is_empty() {
            logging::info!(
                "changing the keys, to cut off a peer that has not said that it is done"
            );
            (self.generation, self.awaited) = (generation.wrapping_add(1), self.rails.len());
            self.unreturned.clear();
            self.rails
                .iter()
                .for_each(|&(worker, place)| out.command(worker, Command::ChangeKeys(place)));
        }
    }

    /// Retires the current rkeys if an unreturned lease can still reach `region` with them.
    pub fn protect(&mut self, region: u64, out: &mut Outbox) {
        if self.unreturned.contains(&region) {
            self.retire(self.generation, out);
        }
    }

    pub fn on_rail_changed(&mut self) {
        self.awaited -= 1;
    }
}
