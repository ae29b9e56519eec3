//! A link's send queues for RNR retry, where a receiver refuses a message for which it has no
//! posted receive. This module does no I/O.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) enum Message {
    /// The message is in this slot of the pool.
    Slot(usize),
    /// A small message frees its slot while it waits, so that paused peers hold no slots.
    Copied(Box<[u8]>),
}

/// Each class has its own queue, since a receiver runs out of large and small receives separately.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Class {
    /// Sent one at a time, since a later message would overtake a refused one.
    Ordered,
    #[default]
    Small,
    Large,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Ordered, Self::Small, Self::Large];
}

#[derive(Default)]
pub(super) struct SendQueue {
    pub waiting: VecDeque<Message>,
    in_flight: usize,
    /// Since when the receiver has refused everything, and when to try one message again.
    refused: Option<(Instant, Instant)>,
}

impl SendQueue {
    /// When the next message may go. `None` while that depends on one that is in flight.
    pub fn next_turn(&self, class: Class, now: Instant) -> Option<Instant> {
        let goes_alone = class == Class::Ordered || self.refused.is_some();
        (!goes_alone || self.in_flight == 0).then(|| self.refused.map_or(now, |(_, retry)| retry))
    }

    pub fn on_sent(&mut self) {
        self.in_flight += 1;
    }

    /// A message has been delivered, or has failed for good.
    pub fn on_ended(&mut self) {
        self.in_flight -= 1;
        self.refused = None;
    }

    /// `jitter`, from 0 to 1, keeps senders that were refused together from retrying together.
    pub fn on_refused(&mut self, message: Message, now: Instant, jitter: f32) {
        self.in_flight -= 1;
        self.waiting.push_front(message);
        let since = self.refused.map_or(now, |(since, _)| since);
        let pause = ((now - since) / 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.refused = Some((since, now + pause.mul_f32(0.5 + jitter / 2.0)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordered_messages_go_one_at_a_time_and_the_others_together() {
        let (mut queue, now) = (SendQueue::default(), Instant::now());
        queue.on_sent();
        assert_eq!(queue.next_turn(Class::Ordered, now), None);
        assert_eq!(queue.next_turn(Class::Small, now), Some(now));
        queue.on_ended();
        assert_eq!(queue.next_turn(Class::Ordered, now), Some(now));
    }

    #[test]
    fn a_paused_receiver_is_tried_ever_more_rarely_with_one_message() {
        let (mut queue, began) = (SendQueue::default(), Instant::now());
        let (mut now, mut tries) = (began, 0);
        while now - began < Duration::from_secs(10) {
            queue.waiting.pop_front();
            queue.on_sent();
            assert!(tries == 0 || queue.next_turn(Class::Large, now).is_none());
            queue.on_refused(Message::Slot(0), now, 1.0);
            let next = queue.next_turn(Class::Large, now).unwrap();
            assert!(next > now && next - now <= LONGEST_PAUSE);
            (now, tries) = (next, tries + 1);
        }
        assert!(tries < 70, "{tries} tries");
        queue.on_sent();
        queue.on_ended();
        assert_eq!(queue.next_turn(Class::Large, began), Some(began));
    }
}
