//! A *GPU bounce pool* is GPU memory, registered with one NIC, in which small pieces are packed for the network.
//!
//! The side that has the pieces gathers them into a slot, and the other side reads that into a slot
//! of its own. No side writes to a peer's bounce pool, since a late write could not be stopped.
//!
//! Only one peer at a time has the rkey of an outbound slot. Before the slot serves another peer,
//! it is cleared and gets a new rkey.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::plan::{Group, Operation};
use crate::rail::Rma;
use crate::sys::sync::lock;
use crate::wire::RemoteKey;

/// How long a slot with a new key waits for its peer, before another may have it.
const RESERVATION: Duration = Duration::from_millis(20);

/// Each direction has its own slots, so that neither can starve the other.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    /// A slot that this peer reads.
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

    /// The address of the first inbound slot, which the others follow, and their local descriptor.
    fn inbound(&self) -> (usize, usize);

    /// Revokes an outbound slot's rkey, clears the slot, and registers it again, without blocking.
    fn renew(self: Arc<Self>, index: usize, then: OnRenewed);
}

#[derive(Clone, Copy, Debug, Default)]
enum Key {
    #[default]
    Absent,
    Coming {
        peer: u64,
    },
    /// Not yet used. The slot is reserved for `RESERVATION` from when another peer first wanted it.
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
    /// The holder of each slot, by side. Zero means free.
    holders: [[u64; BouncePool::SLOTS]; 2],
    keys: [Key; BouncePool::SLOTS],
    /// For each inbound slot whose read was abandoned, when `take` first noticed that.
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

    /// The least recently used free slot, unless a key for `peer` is already being made.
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
    /// The rail's worker, and the rail's index in that worker. Only that worker takes slots.
    pub owner: (usize, usize),
    pub slot_bytes: usize,
    /// How long the NIC may retry a read that was abandoned.
    retry_window: Duration,
    slots: Mutex<Slots>,
    whole_slot: Group,
    memory: Arc<dyn BounceMemory>,
}

/// One slot of a bounce pool, which is freed on drop.
pub(crate) struct BounceSlot {
    /// The rkey with which the peer reads an outbound slot.
    pub key: RemoteKey,
    bounce_pool: Arc<BouncePool>,
    is_inbound: bool,
    index: usize,
}

pub(crate) enum Vacancy {
    Taken(Arc<BounceSlot>),
    /// The holder has its share of slots and has to free one first, or an rkey is being made.
    Wait,
    /// Other holders have all the slots, and may have stalled.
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

    /// `holder` is not zero. For fairness, it gets a slot only while it holds fewer than are free.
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
