//! Our leave to reach the peer's regions, on rails whose keys do not stop RMA that is arriving.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::route::{Job, Mode};

/// How far a run's legs are known to have their leases, and whether the rest have been asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct LeaseCheck {
    legs_granted: usize,
    has_asked: bool,
}

/// Those of one epoch.
#[derive(Default)]
pub(super) struct Leases {
    /// By region, whether it has been granted yet.
    granted: FxHashMap<u64, bool>,
    /// How many have no answer yet.
    pub asked: usize,
    /// The regions to let go of, once no slice reaches them.
    pub revoked: Vec<u64>,
}

fn regions(job: &Job, first_leg: usize) -> impl Iterator<Item = (usize, u64)> {
    let legs = (first_leg..).zip(&job.legs[first_leg..]);
    legs.filter(|(_, leg)| leg.mode == Mode::Direct { leased: true })
        .map(|(number, leg)| (number, job.remote(leg).id))
}

impl Leases {
    /// Whether the job has all that it needs.
    #[inline]
    pub fn cover(&self, job: &Job, check: &mut LeaseCheck) -> bool {
        let lacking = regions(job, check.legs_granted)
            .find(|(_, region)| self.granted.get(region) != Some(&true));
        check.legs_granted = lacking.map_or(job.legs.len(), |(leg, _)| leg);
        lacking.is_none()
    }

    /// Calls `send` with each region of the job that nobody has asked for yet.
    pub fn ask(&mut self, job: &Job, check: &mut LeaseCheck, mut send: impl FnMut(u64)) {
        if std::mem::replace(&mut check.has_asked, true) {
            return;
        }
        for (_, region) in regions(job, check.legs_granted) {
            if let Entry::Vacant(lease) = self.granted.entry(region) {
                lease.insert(false);
                self.asked += 1;
                send(region);
            }
        }
    }

    pub fn on_grant(&mut self, region: u64) {
        if let Some(granted) = self.granted.get_mut(&region) {
            self.asked -= usize::from(!std::mem::replace(granted, true));
        }
    }

    pub fn on_revoke(&mut self, region: u64) {
        self.asked -= usize::from(self.granted.remove(&region) == Some(false));
        self.revoked.push(region);
    }
}
