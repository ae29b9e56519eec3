//! A *depot* is GPU memory, registered with one NIC, in which small pieces are packed for the network.
//!
//! Whoever has the pieces gathers them into a slot, and whoever wants them reads that into a slot of
//! its own. Nobody writes to another's depot, since a late write could not be stopped.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::plan::{Group, Operation};
use crate::rail::{Registration, Rma};
use crate::wire::RemoteKey;

const SLOTS_A_SIDE: usize = 8;

/// The two have slots of their own, so that neither direction can wait for the other's.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Outbound,
    Inbound,
}

#[derive(Debug)]
pub(crate) struct Depot {
    pub rail: usize,
    /// That rail's worker, and its place there. Only that worker takes slots.
    pub seat: (usize, usize),
    pub slot_bytes: usize,
    address: usize,
    registration: Registration,
    /// Zero for a slot that is free.
    holders: [[AtomicU64; SLOTS_A_SIDE]; 2],
    whole_slot: Group,
    _memory: Box<dyn Debug + Send + Sync>,
}

/// It is free again once this is dropped.
pub(crate) struct DepotSlot {
    depot: Arc<Depot>,
    side: usize,
    index: usize,
}

pub(crate) enum Vacancy {
    Taken(Arc<DepotSlot>),
    /// The holder has its share, and gets another as it gives one back.
    Wait,
    /// Others hold them all, and may have stalled.
    Full,
}

impl Depot {
    pub const SLOTS: usize = 2 * SLOTS_A_SIDE;

    /// `memory` keeps all the slots, which begin at `address`.
    pub fn new(
        (rail, seat): (usize, (usize, usize)),
        (address, slot_bytes): (usize, usize),
        registration: Registration,
        memory: impl Debug + Send + Sync + 'static,
    ) -> Arc<Self> {
        let (holders, whole_slot) = (Default::default(), Group::single(slot_bytes as u64));
        let _memory = Box::new(memory);
        Arc::new(Self {
            rail,
            seat,
            slot_bytes,
            address,
            registration,
            holders,
            whole_slot,
            _memory,
        })
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.holders.as_flattened().iter().all(|holder| holder.load(Relaxed) == 0)
    }

    /// A holder, which is not zero, gets a slot only while it has fewer than are free.
    pub fn take(self: &Arc<Self>, side: Side, holder: u64) -> Vacancy {
        let (side, holders) = (side as usize, &self.holders[side as usize]);
        let held_by =
            |holder| (0..SLOTS_A_SIDE).filter(move |&slot| holders[slot].load(Relaxed) == holder);
        match (held_by(holder).count(), held_by(0).next()) {
            (0, None) => Vacancy::Full,
            (held, Some(index)) if held < held_by(0).count() => {
                holders[index].store(holder, Relaxed);
                Vacancy::Taken(Arc::new(DepotSlot { depot: self.clone(), side, index }))
            }
            _ => Vacancy::Wait,
        }
    }
}

impl DepotSlot {
    fn offset(&self) -> usize {
        (self.side * SLOTS_A_SIDE + self.index) * self.depot.slot_bytes
    }

    pub fn address(&self) -> usize {
        self.depot.address + self.offset()
    }

    /// How a peer reads it.
    pub fn key(&self) -> RemoteKey {
        let key = self.depot.registration.key;
        RemoteKey { origin: key.origin + self.offset() as u64, ..key }
    }

    /// The read that fills it with `len` bytes, which fit, from a peer's slot.
    pub fn fetch(&self, remote: RemoteKey, len: u64) -> Rma<'_> {
        let (group, descriptor) = (&self.depot.whole_slot, self.depot.registration.descriptor);
        let (operation, span) = (Operation::Read, group.span(0..len));
        Rma { operation, group, span, local: self.address(), descriptor, remote }
    }
}

impl Drop for DepotSlot {
    fn drop(&mut self) {
        self.depot.holders[self.side][self.index].store(0, Relaxed);
    }
}
