//! Looks for the subscriber that holds the newest version, when no trainer serves one.

use std::collections::BTreeSet;

use super::message::{Member, Message, Outbox, Stamp};
use super::{HEARTBEAT, SILENCE, Time};

pub(super) struct Search {
    unanswered: BTreeSet<u64>,
    best: Option<(Stamp, Member)>,
    /// The trainer's generation, and the oldest version that will do.
    wanted: (u64, u64),
    deadline: Time,
}

impl Search {
    pub fn start(now: Time, wanted: (u64, u64), members: Vec<Member>, out: &mut Outbox) -> Self {
        let mut unanswered = BTreeSet::new();
        let distinct = members.into_iter().filter(|it| unanswered.insert(it.id));
        out.extend(distinct.map(|member| (member, Message::Query)));
        Self { unanswered, best: None, wanted, deadline: now + SILENCE }
    }

    /// Of those that hold the same version, the first to answer wins.
    pub fn on_answer(&mut self, now: Time, member: Member, holds: Option<Stamp>) {
        self.unanswered.remove(&member.id);
        let (generation, at_least) = self.wanted;
        let suits = |it: &Stamp| it.run.generation == generation && it.number >= at_least;
        if let Some(stamp) = holds.filter(suits)
            && self.best.as_ref().is_none_or(|(best, _)| stamp > *best)
        {
            self.best = Some((stamp, member));
            self.deadline = self.deadline.min(now + HEARTBEAT);
        }
    }

    pub fn on_unreachable(&mut self, member: u64) {
        self.unanswered.remove(&member);
    }

    pub fn has_ended(&self, now: Time) -> bool {
        self.unanswered.is_empty() || now >= self.deadline
    }

    pub fn found(self) -> Option<Member> {
        self.best.map(|(_, member)| member)
    }
}
