//! A *GPU bounce pool* is GPU memory, registered with one NIC, in which small pieces are packed for the network.
//!
//! Whoever has the pieces gathers them into a slot, and whoever wants them reads that into a slot of
//! its own. Nobody writes to another's bounce pool, since a late write could not be stopped.
//!
//! Only one peer at a time has the key to an outbound slot. Before the slot serves another, it is
//! cleared and gets a new key.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::plan::{Group, Operation};
use crate::rail::Rma;
use crate::sys::sync::lock;
use crate::wire::RemoteKey;

/// How long a slot with a new key waits for its peer, before another may have it.
const RESERVATION: Duration = Duration::from_millis(20);

/// The two have slots of their own, so that neither direction can wait for the other's.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    /// For that peer to read.
    Outbound {
        peer: u64,
    },
    Inbound,
}

/// Takes a slot's new key, or `None` if it has none.
pub(crate) type OnRenewed = Box<dyn FnOnce(Option<RemoteKey>) + Send>;

/// A bounce pool's slots, of which each side has [`BouncePool::SLOTS`].
pub(crate) trait BounceMemory: Debug + Send + Sync {
    fn outbound(&self, index: usize) -> usize;

    /// The address of the first, which the others follow, and their descriptor.
    fn inbound(&self) -> (usize, usize);

    /// Closes an outbound slot's key, clears the slot, and gives it a new key. It does not block.
    fn renew(self: Arc<Self>, index: usize, then: OnRenewed);
}

#[derive(Clone, Copy, Debug, Default)]
enum Key {
    #[default]
    Absent,
    Coming {
        peer: u64,
    },
    /// Others leave it alone for a while, once they have seen that it has yet to be used.
    New {
        peer: u64,
        key: RemoteKey,
        seen: Option<Instant>,
    },
    Used {
        peer: u64,
        key: RemoteKey,
        last: Instant,
    },
    Failed,
}

#[derive(Debug, Default)]
struct Slots {
    /// For each side, zero for a slot that is free.
    holders: [[u64; BouncePool::SLOTS]; 2],
    keys: [Key; BouncePool::SLOTS],
    /// For each inbound slot whose read was abandoned, since when that is known to `take`.
    abandoned: [Option<Option<Instant>>; BouncePool::SLOTS],
}

impl Slots {
    /// The free slot whose key `peer` has.
    fn keyed_for(&mut self, peer: u64, free: &[usize], now: Instant) -> Option<(usize, RemoteKey)> {
        free.iter().find_map(|&index| match self.keys[index] {
            Key::New { peer: its, key, .. } | Key::Used { peer: its, key, .. } if its == peer => {
                self.keys[index] = Key::Used { peer, key, last: now };
                Some((index, key))
            }
            _ => None,
        })
    }

    /// The free slot that others miss least, unless `peer` has a key coming already.
    fn slot_to_renew(&mut self, peer: u64, free: &[usize], now: Instant) -> Option<usize> {
        if self.keys.iter().any(|key| matches!(*key, Key::Coming { peer: its } if its == peer)) {
            return None;
        }
        let last_use = |&index: &usize| match &mut self.keys[index] {
            Key::Absent => Some((None, index)),
            Key::Used { last, .. } => Some((Some(*last), index)),
            Key::New { seen, .. } => {
                (now - *seen.get_or_insert(now) >= RESERVATION).then_some((*seen, index))
            }
            Key::Coming { .. } | Key::Failed => None,
        };
        free.iter().filter_map(last_use).min().map(|(_, index)| index)
    }
}

#[derive(Debug)]
pub(crate) struct BouncePool {
    pub rail: usize,
    /// That rail's worker, and its place there. Only that worker takes slots.
    pub owner: (usize, usize),
    pub slot_bytes: usize,
    /// How long the NIC may retry a read that was abandoned.
    retry_window: Duration,
    slots: Mutex<Slots>,
    whole_slot: Group,
    memory: Arc<dyn BounceMemory>,
}

/// It is free again once this is dropped.
pub(crate) struct BounceSlot {
    /// How its peer reads it, if it is outbound.
    pub key: RemoteKey,
    bounce_pool: Arc<BouncePool>,
    is_inbound: bool,
    index: usize,
}

pub(crate) enum Vacancy {
    Taken(Arc<BounceSlot>),
    /// The holder has its share, and gets another as it gives one back. Or a key is coming.
    Wait,
    /// Others hold them all, and may have stalled.
    Full,
}

impl BouncePool {
    pub const SLOTS: usize = 8;

    pub fn new(
        (rail, owner): (usize, (usize, usize)),
        slot_bytes: usize,
        retry_window: Duration,
        memory: Arc<dyn BounceMemory>,
    ) -> Arc<Self> {
        let (slots, whole_slot) = (Mutex::default(), Group::single(slot_bytes as u64));
        Arc::new(Self { rail, owner, slot_bytes, retry_window, slots, whole_slot, memory })
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        lock(&self.slots).holders == [[0; Self::SLOTS]; 2]
    }

    /// A holder, which is not zero, gets a slot only while it has fewer than are free.
    pub fn take(self: &Arc<Self>, side: Side, holder: u64, now: Instant) -> Vacancy {
        let (mut slots, is_inbound) = (lock(&self.slots), matches!(side, Side::Inbound));
        let holders = slots.holders[usize::from(is_inbound)];
        for abandoned in &mut slots.abandoned {
            abandoned.take_if(|since| now - *since.get_or_insert(now) >= self.retry_window);
        }
        let is_sound = |index: usize| match side {
            Side::Inbound => slots.abandoned[index].is_none(),
            Side::Outbound { .. } => !matches!(slots.keys[index], Key::Failed),
        };
        let free: smallvec::SmallVec<[usize; Self::SLOTS]> =
            (0..Self::SLOTS).filter(|&index| holders[index] == 0 && is_sound(index)).collect();
        let (index, key) = match (holders.iter().filter(|&&other| other == holder).count(), side) {
            (0, _) if free.is_empty() => return Vacancy::Full,
            (held, _) if held >= free.len() => return Vacancy::Wait,
            (_, Side::Inbound) => (free[0], RemoteKey::default()),
            (_, Side::Outbound { peer }) => match slots.keyed_for(peer, &free, now) {
                Some(found) => found,
                None => {
                    if let Some(index) = slots.slot_to_renew(peer, &free, now) {
                        slots.keys[index] = Key::Coming { peer };
                        drop(slots);
                        self.renew(index, peer);
                    }
                    return Vacancy::Wait;
                }
            },
        };
        slots.holders[usize::from(is_inbound)][index] = holder;
        Vacancy::Taken(Arc::new(BounceSlot { key, bounce_pool: self.clone(), is_inbound, index }))
    }

    fn renew(self: &Arc<Self>, index: usize, peer: u64) {
        let bounce_pool = self.clone();
        let keep = move |key: Option<_>| {
            lock(&bounce_pool.slots).keys[index] =
                key.map_or(Key::Failed, |key| Key::New { peer, key, seen: None });
        };
        self.memory.clone().renew(index, Box::new(keep));
    }
}

impl BounceSlot {
    pub fn address(&self) -> usize {
        let BouncePool { memory, slot_bytes, .. } = &*self.bounce_pool;
        if self.is_inbound {
            memory.inbound().0 + self.index * slot_bytes
        } else {
            memory.outbound(self.index)
        }
    }

    /// Keeps an inbound slot out of use for as long as its read can land.
    pub fn abandon(&self) {
        lock(&self.bounce_pool.slots).abandoned[self.index] = Some(None);
    }

    /// The read that fills an inbound slot with `len` bytes, which fit, from a peer's slot.
    pub fn fetch(&self, remote: RemoteKey, len: u64) -> Rma<'_> {
        let (group, descriptor) =
            (&self.bounce_pool.whole_slot, self.bounce_pool.memory.inbound().1);
        let (operation, span) = (Operation::Read, group.span(0..len));
        Rma { operation, group, span, local: self.address(), descriptor, remote, is_last: true }
    }
}

impl Drop for BounceSlot {
    fn drop(&mut self) {
        lock(&self.bounce_pool.slots).holders[usize::from(self.is_inbound)][self.index] = 0;
    }
}
