//! RNR retry: resends the messages that a receiver has refused, when each is due.

use std::time::Duration;

use super::{SlotUse, Traffic};
use crate::fabric::{Failure, Opcode};
use crate::rail::network::pool::{ENVELOPE_BYTES, SlotKind};
use crate::rail::network::resend::{Class, Message};
use crate::rail::{LinkId, NoBuffer};

/// How soon a message that found no slot is tried again.
const WAIT_FOR_SLOT: Duration = Duration::from_micros(200);

impl Traffic {
    pub(super) fn set_aside(&mut self, slot: usize) -> Message {
        if self.pool.kind(slot) != SlotKind::Small {
            return Message::Slot(slot);
        }
        let len = self.slots[slot].request.len[0] - ENVELOPE_BYTES;
        // SAFETY: the slot holds that message, and no operation has it.
        let bytes = unsafe { self.pool.buffer(slot, len) }.bytes().into();
        self.release(slot);
        Message::Copied(bytes)
    }

    pub(super) fn schedule_resend(&mut self, id: LinkId, class: Class) {
        let Some(link) = self.links.get_mut(id) else { return };
        let sends = &link.sends[class as usize];
        if let Some(turn) = sends.next_turn(class, self.now).filter(|_| !sends.waiting.is_empty()) {
            self.next_resend = Some(self.next_resend.map_or(turn, |next| next.min(turn)));
            if !std::mem::replace(&mut link.is_resending, true) {
                self.resending.push(id);
            }
        }
    }

    /// Sends the waiting messages that are due.
    #[inline]
    pub fn resend(&mut self) {
        if self.next_resend.take_if(|next| *next <= self.now).is_some() {
            self.resend_now();
        }
    }

    #[cold]
    fn resend_now(&mut self) {
        let mut lacks_slot = false;
        for id in std::mem::take(&mut self.resending) {
            let Some(link) = self.links.get_mut(id) else { continue };
            link.is_resending = false;
            for class in Class::ALL {
                lacks_slot |= self.resend_on(id, class).is_err();
                self.schedule_resend(id, class);
            }
        }
        if lacks_slot {
            self.next_resend = Some(self.now + WAIT_FOR_SLOT);
        }
    }

    fn resend_on(&mut self, id: LinkId, class: Class) -> Result<(), NoBuffer> {
        loop {
            let sends = &self.links[id].sends[class as usize];
            let is_due = sends.next_turn(class, self.now).is_some_and(|turn| turn <= self.now);
            let slot = match sends.waiting.front().filter(|_| is_due) {
                Some(&Message::Slot(slot)) => slot,
                Some(Message::Copied(_)) => self.take(id, SlotKind::Small)?,
                None => return Ok(()),
            };
            if let Some(Message::Copied(bytes)) =
                self.links[id].sends[class as usize].waiting.pop_front()
            {
                // SAFETY: we have just taken the slot, and the bytes came from one of its kind.
                unsafe { self.pool.buffer(slot, bytes.len()) }.bytes_mut().copy_from_slice(&bytes);
                self.prepare_send(id, slot, bytes.len(), class);
            }
            self.start_send(id, slot);
        }
    }

    pub fn time_to_resend(&self) -> Duration {
        self.next_resend.map_or(Duration::MAX, |next| next - self.now)
    }

    pub(super) fn is_not_ready(&self, slot: usize, failure: &Failure) -> bool {
        self.slots[slot].request.opcode == Opcode::TaggedSend
            && self
                .profile
                .rnr
                .as_ref()
                .is_some_and(|rnr| rnr.not_ready.contains(&failure.provider_code))
            && self.links.get(self.slots[slot].link).is_some_and(|link| !link.closing)
    }

    /// The peer's endpoint is there, but has no receive for the message.
    pub(super) fn on_refused(&mut self, slot: usize) {
        let SlotUse { link: id, class, .. } = self.slots[slot];
        self.slots[slot].posted_on = 0;
        self.posted -= 1;
        let message = self.set_aside(slot);
        let link = &mut self.links[id];
        link.posted -= 1;
        link.acknowledgements.0 += 1;
        link.sends[class as usize].on_refused(message, self.now, fastrand::f32());
        self.schedule_resend(id, class);
    }
}
