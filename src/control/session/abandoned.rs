//! RMA that was cut off while the NIC owned it.
//!
//! A NIC retries an operation from a buffer of its own, whatever became of its endpoint. So its transfer
//! does not end until the target has changed its keys or has gone, or the NIC has given up. Each probe
//! asks for new keys meanwhile, so no lane comes up, and nothing is replayed, before that.

use std::time::Instant;

use super::requests::Request;
use super::{Context, Session};
use crate::sys::logging;
use crate::wire::Generation;

#[derive(Clone, Copy)]
pub(super) struct Abandoned {
    /// The generation of the rkeys that the abandoned operations use.
    pub generation: Generation,
    until: Instant,
}

impl Session {
    /// Records an abandoned operation. Returns whether it can still land.
    pub(super) fn on_abandoned(&mut self, lane: usize, context: &Context) -> bool {
        let rail = self.peer_info.rail(lane);
        let (generation, until) = (self.generation, context.clock.now + rail.tuning.retry_window);
        if rail.profile.changes_keys
            && self.abandoned.replace(Abandoned { generation, until }).is_none()
        {
            logging::warn!(
                "{} may yet retry operations with peer {:?} that were cut off, so their transfers wait until \
                 it answers, or for {:?}",
                rail.name,
                self.peer_info.metadata.name,
                rail.tuning.retry_window
            );
        }
        rail.profile.changes_keys
    }

    /// Releases the requests that waited, once no abandoned operation can land any more.
    pub(super) fn forget_abandoned(&mut self, context: &mut Context) {
        if self.abandoned.take().is_some() {
            let requests = self.requests.all.iter_mut();
            let waiting = requests.filter_map(|(key, request)| {
                std::mem::take(&mut request.has_abandoned_ops).then_some(key)
            });
            let keys: Vec<_> = waiting.collect();
            keys.into_iter().for_each(|key| self.settle(key, context));
        }
    }

    pub(super) fn watch_abandoned(&mut self, context: &mut Context) {
        match self.abandoned {
            Some(Abandoned { until, .. }) if context.clock.now >= until => {
                self.forget_abandoned(context)
            }
            // Choosing a control lane opens and probes one if none is up.
            Some(_) => _ = self.lanes.choose_control(),
            None => {}
        }
    }

    pub fn can_land_late(&self) -> bool {
        let can_land_late = |request: &Request| {
            request.has_copies
                || request.dealt.iter().any(|it| match it.uses_messages {
                    true => request.writes_to_gpu(),
                    false => self.peer_info.rail(it.lane).profile.changes_keys,
                })
        };
        self.abandoned.is_some() || self.requests.all.values().any(can_land_late)
    }
}
