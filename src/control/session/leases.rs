//! Leases: our permission to access the peer's regions, on rails where closing a registration does
//! not stop RMA that is arriving.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::plan::Operation;
use crate::request::Job;
use crate::route::Mode;
use crate::wire::Refusal;

/// A peer that has revoked this many leases, and this share of them, is taken to revoke the rest too.
const REVOCATIONS_IN_A_SERIES: usize = 8;
const SHARE_IN_A_SERIES: usize = 256;

/// How many of a request's legs are known to have leases, and whether the rest have been asked for.
#[derive(Clone, Copy, Default)]
pub(super) struct LeaseCheck {
    legs_granted: usize,
    has_asked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lease {
    /// Asked for by the message with this number, and not yet granted.
    Asked(u32),
    Granted {
        is_read_only: bool,
    },
}

/// The leases of one epoch.
#[derive(Default)]
pub(super) struct Leases {
    by_region: FxHashMap<u64, Lease>,
    /// The number of the last `Lease` or `Release` message.
    number: u32,
    /// How many leases have been asked for and have no answer yet.
    pub asked: usize,
    /// The regions whose leases are to be returned once no slice accesses them.
    pub revoked: FxHashSet<u64>,
    /// The revocations since all idle leases were last returned.
    revocations: usize,
}

fn regions(job: &Job, first_leg: usize) -> impl Iterator<Item = (usize, u64)> {
    let legs = (first_leg..).zip(&job.legs[first_leg..]);
    legs.filter(|(_, leg)| leg.mode == Mode::Direct { leased: true })
        .map(|(number, leg)| (number, job.remote(leg).id))
}

impl Leases {
    /// Whether the job has all its leases. Fails if the job would write a read-only region.
    #[inline]
    pub fn cover(&self, job: &Job, check: &mut LeaseCheck) -> Result<bool, Refusal> {
        for (leg, region) in regions(job, check.legs_granted) {
            check.legs_granted = leg;
            match self.by_region.get(&region) {
                Some(Lease::Granted { is_read_only: true })
                    if job.operation == Operation::Write =>
                {
                    return Err(Refusal::ReadOnly);
                }
                Some(Lease::Granted { .. }) => {}
                _ => return Ok(false),
            }
        }
        check.legs_granted = job.legs.len();
        Ok(true)
    }

    fn next_number(&mut self) -> u32 {
        self.number = self.number.saturating_add(1);
        self.number
    }

    /// The job's regions whose leases have yet to be asked for, and the number for the caller's
    /// message.
    pub fn ask(&mut self, job: &Job, check: &mut LeaseCheck) -> (Vec<u64>, u32) {
        let mut lacking = Vec::new();
        if std::mem::replace(&mut check.has_asked, true) {
            return (lacking, 0);
        }
        let number = self.next_number();
        for (_, region) in regions(job, check.legs_granted) {
            if let Entry::Vacant(lease) = self.by_region.entry(region) {
                lease.insert(Lease::Asked(number));
                lacking.push(region);
            }
        }
        self.asked += lacking.len();
        (lacking, number)
    }

    pub fn on_grant(&mut self, region: u64, number: u32, is_read_only: bool) {
        if let Some(lease) =
            self.by_region.get_mut(&region).filter(|it| **it == Lease::Asked(number))
        {
            *lease = Lease::Granted { is_read_only };
            self.asked -= 1;
        }
    }

    pub fn on_revoke(&mut self, region: u64) {
        self.asked -= usize::from(matches!(self.by_region.remove(&region), Some(Lease::Asked(_))));
        self.revoked.insert(region);
        self.revocations += 1;
    }

    /// Gives up every lease. No job may be running.
    pub fn release_all(&mut self) -> (Vec<u64>, u32) {
        self.asked = 0;
        (self.by_region.drain().map(|(region, _)| region).collect(), self.next_number())
    }

    /// The regions whose leases to return now. `jobs` are the running ones, each with whether it
    /// has slices in flight.
    ///
    /// Each revocation costs the peer a round trip, so after a series of them all idle leases go.
    pub fn release<'a>(
        &mut self,
        jobs: impl Iterator<Item = (&'a Job, bool)> + Clone,
    ) -> (Vec<u64>, u32) {
        let reached = |only_moving: bool| {
            let jobs = jobs.clone().filter(move |&(_, is_moving)| is_moving || !only_moving);
            jobs.flat_map(|(job, _)| job.remotes.iter().map(|region| region.id))
        };
        let held = reached(true).filter(|region| self.revoked.contains(region)).collect();
        let revoked = std::mem::replace(&mut self.revoked, held);
        let mut released: Vec<_> = revoked.difference(&self.revoked).copied().collect();
        if self.revocations >= REVOCATIONS_IN_A_SERIES.max(self.by_region.len() / SHARE_IN_A_SERIES)
        {
            self.revocations = 0;
            let needed: FxHashSet<_> = reached(false).collect();
            let idle = self.by_region.extract_if(|id, lease| {
                matches!(lease, Lease::Granted { .. }) && !needed.contains(id)
            });
            released.extend(idle.map(|(region, _)| region));
        }
        (released, self.next_number())
    }
}
