//! RMA that was cut off while the NIC had it in hand.
//!
//! A NIC retries an operation from a buffer of its own, whatever became of its endpoint. So its transfer
//! does not end until the target has changed its keys or has gone, or the NIC has given up. Each probe
//! asks for new keys meanwhile, so no lane comes up, and nothing is replayed, before that.

use std::time::Instant;

use super::runs::Run;
use super::{Office, Session};
use crate::sys::logging;
use crate::wire::Generation;

#[derive(Clone, Copy)]
pub(super) struct Abandoned {
    /// That of their keys.
    pub generation: Generation,
    until: Instant,
}

impl Session {
    /// Says whether such an operation can still land.
    pub(super) fn on_abandoned(&mut self, lane: usize, office: &Office) -> bool {
        let rail = self.contact.rail(lane);
        let (generation, until) = (self.generation, office.clock.now + rail.tuning.retry_window);
        if rail.profile.changes_keys
            && self.abandoned.replace(Abandoned { generation, until }).is_none()
        {
            logging::warn!(
                "{} may yet retry operations with peer {:?} that were cut off, so their transfers wait until \
                 it answers, or for {:?}",
                rail.name,
                self.contact.metadata.name,
                rail.tuning.retry_window
            );
        }
        rail.profile.changes_keys
    }

    /// None of them can land any more.
    pub(super) fn forget_abandoned(&mut self, office: &mut Office) {
        if self.abandoned.take().is_some() {
            let runs = self.runs.all.iter_mut();
            let waiting =
                runs.filter_map(|(key, run)| std::mem::take(&mut run.has_strays).then_some(key));
            let keys: Vec<_> = waiting.collect();
            keys.into_iter().for_each(|key| self.settle(key, office));
        }
    }

    pub(super) fn watch_abandoned(&mut self, office: &mut Office) {
        match self.abandoned {
            Some(Abandoned { until, .. }) if office.clock.now >= until => {
                self.forget_abandoned(office)
            }
            // That has a lane probed.
            Some(_) => _ = self.lanes.choose_control(),
            None => {}
        }
    }

    pub fn can_land_late(&self) -> bool {
        let can_land_late = |run: &Run| {
            run.has_copies
                || run.dealt.iter().any(|it| match it.is_relayed {
                    true => run.writes_to_gpu(),
                    false => self.contact.rail(it.lane).profile.changes_keys,
                })
        };
        self.abandoned.is_some() || self.runs.all.values().any(can_land_late)
    }
}
