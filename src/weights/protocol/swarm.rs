//! Arranges the subscribers that pull one version of the same boxes.
//!
//! Those that arrive together form two binary trees, one for each stripe. A subscriber is an inner node
//! of one and a leaf of the other, so it sends no more than it receives, and the depth is logarithmic.
//! Each batch leaves one place free in each tree, where the next batch hangs. Only one subscriber of
//! each host is in the trees, and the others read from that one.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::Time;
use super::message::{Member, STRIPES};

/// The pause between batches doubles from the first to the second, so that a crowd makes few of them.
const BATCH_PAUSES: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(100)];

/// The first of a batch waits for others for this share of a copy's time, and at most for that long.
/// Each further batch makes the trees deeper.
const GATHERING_SHARE: u32 = 64;
const LONGEST_GATHERING: Duration = Duration::from_millis(60);

/// A subscriber, or `None` for the origin of the version.
pub(super) type Parent = Option<u64>;

struct Node {
    member: Member,
    host: u64,
    /// `None` until it has a place.
    batch: Option<u32>,
    parents: Option<[Parent; STRIPES]>,
    is_done: bool,
    /// It has failed a follower, and gets no more.
    is_suspect: bool,
    /// The origin has failed it.
    avoids_origin: bool,
}

#[derive(Default)]
pub(super) struct Swarm {
    nodes: BTreeMap<u64, Node>,
    joining: Vec<u64>,
    /// The parents that can take another child, the nearest to the origin first.
    free: [VecDeque<Parent>; STRIPES],
    /// The node that each host's other nodes read from.
    leaders: BTreeMap<u64, u64>,
    batches: u32,
    next_batch: Time,
    is_broken: bool,
}

impl Swarm {
    pub fn join(&mut self, now: Time, member: Member, host: u64, copy_time: Option<Duration>) {
        if self.joining.is_empty() {
            let gathering = copy_time.map_or(LONGEST_GATHERING, |it| it / GATHERING_SHARE);
            self.next_batch = self.next_batch.max(now + gathering.min(LONGEST_GATHERING));
        }
        // One that was done and starts again may have followers, which it must not come to follow.
        self.is_broken |= self.nodes.contains_key(&member.id);
        self.remove(member.id);
        self.joining.push(member.id);
        let node = Node {
            member,
            host,
            batch: None,
            parents: None,
            is_done: false,
            is_suspect: false,
            avoids_origin: false,
        };
        self.nodes.insert(node.member.id, node);
    }

    /// The followers of a node that is done keep it, since they are usually about to finish too.
    pub fn remove(&mut self, id: u64) {
        if let Some(node) = self.nodes.remove(&id) {
            self.is_broken |= !node.is_done && node.batch.is_some();
            self.joining.retain(|&other| other != id);
            self.free.iter_mut().for_each(|free| free.retain(|&other| other != Some(id)));
            if self.leaders.get(&node.host) == Some(&id) {
                self.leaders.remove(&node.host);
            }
        }
    }

    pub fn finish(&mut self, id: u64) {
        self.nodes.entry(id).and_modify(|node| node.is_done = true);
        self.joining.retain(|&other| other != id);
    }

    /// The node's parent in a stripe has failed it. The node gets an answer from `arrange`.
    pub fn accuse(&mut self, id: u64, failed: [bool; STRIPES]) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let parents = node.parents.take().into_iter().flatten().zip(failed);
        let accused: Vec<_> = parents.filter(|it| it.1).map(|it| it.0).collect();
        if accused.contains(&None) {
            self.batches += 1;
            (node.batch, node.avoids_origin) = (Some(self.batches), true);
        }
        for parent in accused.into_iter().flatten() {
            self.nodes.entry(parent).and_modify(|it| it.is_suspect = true);
        }
        self.is_broken = true;
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub fn member(&self, id: u64) -> Option<&Member> {
        self.nodes.get(&id).map(|node| &node.member)
    }

    pub fn is_pulling(&self) -> bool {
        self.nodes.values().any(|node| !node.is_done)
    }

    /// When `arrange` has work to do.
    pub fn deadline(&self) -> Option<Time> {
        (!self.joining.is_empty()).then_some(self.next_batch)
    }

    /// Places the nodes that need it, and returns those whose parents have changed.
    pub fn arrange(&mut self, now: Time) -> Vec<(u64, [Parent; STRIPES])> {
        let mut changes = Vec::new();
        let is_due = self.deadline().is_some_and(|it| it <= now);
        let has_room = self.free.iter().all(|it| !it.is_empty());
        if self.is_broken || (is_due && !has_room) {
            self.rebuild(&mut changes);
        }
        if is_due {
            let [first, longest] = BATCH_PAUSES;
            self.next_batch = now + longest.min(first * (1 << self.batches.min(16)));
            self.batches += 1;
            let batch = std::mem::take(&mut self.joining);
            for id in &batch {
                self.nodes.entry(*id).and_modify(|node| node.batch = Some(self.batches));
            }
            self.attach(batch, &mut changes);
        }
        changes
    }

    /// Batches keep their order, so that no node waits for one that started after it.
    fn rebuild(&mut self, changes: &mut Vec<(u64, [Parent; STRIPES])>) {
        let done = || self.nodes.iter().filter(|(_, it)| it.is_done && !it.is_suspect);
        let roots = std::iter::once(None).chain(done().map(|(&id, _)| Some(id)));
        self.free = [(); STRIPES].map(|()| roots.clone().collect());
        self.leaders = done().map(|(&id, node)| (node.host, id)).collect();
        self.is_broken = false;
        let mut batches = BTreeMap::<_, Vec<_>>::new();
        for (&id, node) in self.nodes.iter().filter(|(_, it)| !it.is_done) {
            node.batch.into_iter().for_each(|batch| batches.entry(batch).or_default().push(id));
        }
        batches.into_values().for_each(|batch| self.attach(batch, changes));
    }

    fn attach(&mut self, mut batch: Vec<u64>, changes: &mut Vec<(u64, [Parent; STRIPES])>) {
        // The same subscribers get the same parents at every version, and so keep their plans.
        batch.sort_unstable_by_key(|id| (self.nodes[id].is_suspect, *id));
        let (mut placed, mut relays, mut suspects) = (Vec::new(), Vec::new(), Vec::new());
        for id in batch {
            let node = &self.nodes[&id];
            match self.leaders.get(&node.host) {
                Some(&leader) => placed.push((id, [Some(leader); STRIPES])),
                None if node.is_suspect => suspects.push(id),
                None => {
                    self.leaders.insert(node.host, id);
                    relays.push((id, [None; STRIPES]));
                }
            }
        }
        let count = relays.len();
        for (stripe, free) in self.free.iter_mut().enumerate() {
            for (at, (id, parents)) in relays.iter_mut().enumerate() {
                if self.nodes[id].avoids_origin && free.len() > 1 && free[0].is_none() {
                    free.swap(0, 1);
                }
                parents[stripe] = free.pop_front().flatten();
                let children = count.saturating_sub(2 * at).min(2);
                free.extend(std::iter::repeat_n(Some(*id), children));
            }
            relays.reverse();
        }
        // A suspect offers no place in return for its own, so it shares one.
        let shared = self.free.each_ref().map(|free| free.back().copied().flatten());
        placed.extend(relays.into_iter().chain(suspects.into_iter().map(|id| (id, shared))));
        for (id, parents) in placed {
            if self
                .nodes
                .get_mut(&id)
                .is_some_and(|it| it.parents.replace(parents) != Some(parents))
            {
                changes.push((id, parents));
            }
        }
    }
}
