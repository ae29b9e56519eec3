//! A source's list of the subscribers to which it announces chunks.

use std::collections::BTreeMap;

use super::message::{Member, Message, Outbox, Parts, STRIPES, Stamp};
use super::{SILENCE, Time};

/// A member's id, and its number for the feed.
pub(crate) type FeedKey = (u64, u64);

pub(super) struct Follower {
    member: Member,
    pub stamp: Stamp,
    pub stripe: usize,
    /// The positions that have yet to be announced.
    pub rest: std::ops::Range<usize>,
    pub parts: Parts,
    /// Checksums are being computed for it.
    pub is_busy: bool,
    heard: Time,
}

#[derive(Default)]
pub(super) struct Followers(pub BTreeMap<FeedKey, Follower>);

impl Followers {
    /// Takes `Follow`, `Ping` and `Close`, and ignores the rest.
    pub fn on_message(&mut self, now: Time, member: Member, message: Message, out: &mut Outbox) {
        match message {
            Message::Follow { feed, stamp, stripe, first, end, parts }
                if stripe < STRIPES && first < end =>
            {
                let (key, rest, is_busy) = ((member.id, feed), first..end, false);
                self.0.insert(
                    key,
                    Follower { member, stamp, stripe, rest, parts, is_busy, heard: now },
                );
            }
            Message::Ping { feed } => match self.0.get_mut(&(member.id, feed)) {
                Some(follower) => {
                    follower.heard = now;
                    self.announce((member.id, feed), Vec::new(), out);
                }
                None => out.push((member, Message::Gone { feed })),
            },
            Message::Close { feed } => drop(self.0.remove(&(member.id, feed))),
            _ => {}
        }
    }

    /// Sends the next checksums. A follower that has had them all is forgotten.
    pub fn announce(&mut self, key: FeedKey, sums: Vec<u64>, out: &mut Outbox) {
        let Some(follower) = self.0.get_mut(&key) else { return };
        let first = follower.rest.start;
        follower.rest.start += sums.len();
        out.push((follower.member.clone(), Message::Have { feed: key.1, first, sums }));
        if follower.rest.is_empty() {
            self.0.remove(&key);
        }
    }

    /// Dismisses the followers that `keep` refuses, and forgets the silent ones.
    pub fn retain(&mut self, now: Time, out: &mut Outbox, keep: impl Fn(FeedKey, Stamp) -> bool) {
        self.0.retain(|&key, follower| {
            let is_kept = keep(key, follower.stamp);
            if !is_kept {
                out.push((follower.member.clone(), Message::Gone { feed: key.1 }));
            }
            is_kept && now <= follower.heard + 2 * SILENCE
        });
    }
}
