//! The receives that a network rail keeps posted, which all its links share.

use super::Traffic;
use crate::fabric::{CompletionQueue, Endpoint};
use crate::rail::network::pool::{ENVELOPE_BYTES, SlotKind};

impl Traffic {
    /// Few receives are kept posted, but more than stalled links can tie up in mid-message.
    #[inline]
    fn lacks_receives(&self) -> bool {
        self.receives < 2 + self.links.len().max(2)
    }

    #[inline]
    pub fn wants_receives(&self) -> bool {
        self.profile.rnr.is_some() || self.lacks_receives()
    }

    /// Posts the missing receives. With RNR, posts every free receive buffer.
    pub fn receive_on(&mut self, endpoint: &Endpoint) {
        while self.wants_receives() {
            let kinds = [SlotKind::Receive, SlotKind::SmallReceive];
            let slot = kinds.into_iter().find_map(|kind| self.pool.take(kind));
            if !slot.is_some_and(|slot| self.post_receive(endpoint, slot)) {
                return;
            }
        }
    }

    /// Posts the missing receives from single-use overflow slots. Returns whether any was posted.
    pub fn overflow_receives(&mut self, endpoint: &Endpoint) -> bool {
        let before = self.receives;
        while self.lacks_receives()
            && let Some(slot) = self.take_overflow(SlotKind::Receive)
            && self.post_receive(endpoint, slot)
        {}
        self.receives > before
    }

    #[inline]
    fn post_receive(&mut self, endpoint: &Endpoint, slot: usize) -> bool {
        let (address, len) =
            (self.pool.envelope(slot) as usize, ENVELOPE_BYTES + self.pool.room(slot));
        let tag = self.profile.rnr.is_some().then(|| self.pool.kind(slot).tag());
        let context = self.pool.context(slot);
        // SAFETY: the slot is not reused until it has completed, and the pool outlives the endpoint.
        if unsafe { endpoint.receive(address, len, self.descriptor, tag, context) }.is_err() {
            self.pool.give(slot);
            return false;
        }
        (self.receives, self.newest_receive) = (self.receives + 1, slot);
        if !self.profile.connected && tag.is_none() {
            self.order.expect(slot);
        }
        true
    }

    /// Whether every receive holds a partial message. Receives are matched in order, and the only
    /// test for a free one is to cancel it, so this cancels the newest.
    pub fn are_receives_taken(&mut self, receiver: &Endpoint, cq: &CompletionQueue) -> bool {
        let before = self.receives;
        receiver.cancel(self.pool.context(self.newest_receive));
        while self.reap(cq) > 0 {}
        before > 0 && self.receives == before
    }
}
