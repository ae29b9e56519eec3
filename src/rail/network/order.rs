//! Puts received messages back in the order in which they were sent. It does no I/O.
//!
//! `FI_ORDER_SAS` orders only the matching of messages with receives. A long message is fetched
//! after that, so it completes after short ones that followed it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// How long one message, whose sender may have died, can hold up the others.
const TIME_LIMIT: Duration = Duration::from_millis(20);

pub(super) struct Order<T> {
    /// The receives' slots in posting order, each with its message once that has completed.
    receives: VecDeque<(usize, Option<T>)>,
    /// How many of them have their message.
    held: usize,
    held_since: Option<Instant>,
}

impl<T> Order<T> {
    pub fn new() -> Self {
        Self { receives: VecDeque::new(), held: 0, held_since: None }
    }

    pub fn expect(&mut self, slot: usize) {
        self.receives.push_back((slot, None));
    }

    /// Completes a receive, which may have failed. Returns the message if its order is not tracked.
    pub fn complete(&mut self, slot: usize, message: Option<T>) -> Option<T> {
        let Some(place) = self.receives.iter().position(|(other, _)| *other == slot) else {
            return message;
        };
        match message {
            Some(message) => (self.receives[place].1, self.held) = (Some(message), self.held + 1),
            None => drop(self.receives.remove(place)),
        }
        None
    }

    pub fn is_holding(&self) -> bool {
        self.held > 0
    }

    /// Appends the messages that are now in order.
    pub fn release(&mut self, now: Instant, messages: &mut Vec<T>) {
        while self.is_holding() {
            let is_whole = self.receives[0].1.is_some();
            if !is_whole && now - *self.held_since.get_or_insert(now) < TIME_LIMIT {
                return;
            }
            messages.extend(self.receives.pop_front().and_then(|(_, message)| message));
            self.held -= usize::from(is_whole);
            self.held_since.take_if(|_| is_whole);
        }
        self.held_since = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_waits_for_earlier_ones_but_not_for_long() {
        let (mut order, mut messages, now) = (Order::new(), Vec::new(), Instant::now());
        (0..6).for_each(|slot| order.expect(slot));
        for (slot, message) in [(2, Some('c')), (1, None), (4, Some('e')), (0, Some('a'))] {
            assert_eq!(order.complete(slot, message), None);
            order.release(now, &mut messages);
        }
        assert_eq!(messages, ['a', 'c']);
        order.release(now + TIME_LIMIT, &mut messages);
        assert_eq!(messages, ['a', 'c', 'e']);
        assert_eq!(order.complete(3, Some('d')), Some('d'));
        assert!(!order.is_holding());
    }
}
