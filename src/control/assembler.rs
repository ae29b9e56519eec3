//! Reassembles one remote initiator's notifications from fragments, each once and in order.

use crate::request::{Inbox, cost};
use crate::wire::{Ack, Fragment, MAX_NOTE_BYTES, Nack, Position};

#[derive(Default)]
pub(super) struct Assembler {
    next: Position,
    /// The incomplete notification and its full size, for which the inbox has reserved room.
    partial: Option<(Vec<u8>, usize)>,
    nack: Option<(Nack, u32)>,
    /// The latest attempt. Earlier ones are ignored, since a sender that finds no room renumbers.
    attempt: u32,
}

impl Assembler {
    pub fn take(&mut self, initiator: u64, fragment: Fragment, bytes: &[u8], inbox: &Inbox) {
        let Fragment { at, total, held, attempt } = fragment;
        let total = total as usize;
        if total > MAX_NOTE_BYTES || at.offset as usize + bytes.len() > total || at.note == u64::MAX
        {
            return;
        }
        if attempt < self.attempt {
            return;
        }
        self.attempt = attempt;
        self.nack.take_if(|(_, earlier)| *earlier < attempt);
        let oldest = at.note.saturating_sub(held.into());
        if oldest > self.next.note {
            self.drop_partial(inbox);
            self.next.note = oldest;
        }
        if at != self.next {
            if at > self.next {
                self.nack = Some((Nack::Gap, attempt));
            }
            return;
        }
        if self.partial.is_none() && !inbox.reserve(cost(total)) {
            self.nack = Some((Nack::Full, attempt));
            self.attempt = attempt.saturating_add(1);
            return;
        }
        // The buffer grows with the bytes that arrive, not with the size that was announced.
        let (note, expected) = self.partial.get_or_insert_with(|| (Vec::new(), total));
        if *expected != total {
            return self.drop_partial(inbox);
        }
        note.extend_from_slice(bytes);
        // A gap stays to be reported, since the fragment that overtook this one was dropped.
        self.next = fragment.end(bytes.len());
        if let Some((mut note, _)) = self.partial.take_if(|(note, _)| note.len() == total) {
            note.shrink_to_fit();
            inbox.deliver(initiator, note);
        }
    }

    pub fn has_partial(&self) -> bool {
        self.partial.is_some()
    }

    fn drop_partial(&mut self, inbox: &Inbox) {
        self.partial.take().inspect(|(_, total)| inbox.unreserve(cost(*total)));
        self.next.offset = 0;
    }

    pub fn end_epoch(&mut self, inbox: &Inbox) {
        self.drop_partial(inbox);
        (self.nack, self.attempt) = (None, 0);
    }

    pub fn ack(&mut self, inbox: &Inbox) -> Ack {
        // The sender counts the incomplete notification against the room itself.
        let room = inbox.room() + self.partial.as_ref().map_or(0, |(_, total)| cost(*total));
        Ack { next: self.next, room: room as u64, nack: self.nack.take() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire;

    fn offer(assembler: &mut Assembler, inbox: &Inbox, note: u64, attempt: u32, message: &[u8]) {
        let (bytes, at) = (wire::encode_note("", message), Position { note, offset: 0 });
        let fragment = Fragment { at, total: bytes.len() as u32, held: note as u32, attempt };
        assembler.take(1, fragment, &bytes, inbox);
    }

    fn messages(inbox: &Inbox) -> Vec<Vec<u8>> {
        inbox.collect().0.into_iter().map(|notification| notification.message).collect()
    }

    #[test]
    fn a_late_fragment_of_a_numbering_that_found_no_room_is_ignored() {
        let (mut assembler, inbox) = (Assembler::default(), Inbox::new(200));
        offer(&mut assembler, &inbox, 0, 0, &[0; 300]);
        assert_eq!(assembler.ack(&inbox).nack, Some((Nack::Full, 0)));
        // The sender drops that one, so what was its second note is now its first.
        offer(&mut assembler, &inbox, 0, 1, b"second");
        offer(&mut assembler, &inbox, 1, 0, b"second");
        assert_eq!(messages(&inbox), [b"second"]);
    }

    #[test]
    fn a_gap_is_reported_even_if_it_has_closed() {
        let (mut assembler, inbox) = (Assembler::default(), Inbox::new(200));
        offer(&mut assembler, &inbox, 1, 0, b"dropped");
        offer(&mut assembler, &inbox, 0, 0, b"first");
        assert_eq!(assembler.ack(&inbox).nack, Some((Nack::Gap, 0)));
        assert_eq!(messages(&inbox), [b"first"]);
    }
}
