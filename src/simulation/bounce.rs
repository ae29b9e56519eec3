//! A bounce pool's slots in the simulation's memory.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::sync::Arc;

use super::memory::Heap;
use crate::fabric::{Access, MemoryRange};
use crate::rail::{Registrar, Registration};
use crate::request::{BounceMemory, BouncePool, OnRenewed};

pub(super) const SLOT_BYTES: usize = 400;

pub(super) struct SimulatedSlots {
    /// The outbound slots, and then the inbound ones.
    address: usize,
    /// One registration for each outbound slot, and then one for all the inbound ones.
    registrations: RefCell<[Option<Registration>; BouncePool::SLOTS + 1]>,
    registrar: Arc<dyn Registrar>,
    heap: Rc<Heap>,
}

// SAFETY: a simulation never leaves the thread that made it.
unsafe impl Send for SimulatedSlots {}
// SAFETY: as above.
unsafe impl Sync for SimulatedSlots {}

impl SimulatedSlots {
    pub fn new(registrar: Arc<dyn Registrar>, heap: Rc<Heap>) -> Self {
        let address = heap.allocate(2 * BouncePool::SLOTS * SLOT_BYTES);
        let slots = Self { address, registrations: RefCell::default(), registrar, heap };
        slots.register(BouncePool::SLOTS, BouncePool::SLOTS * SLOT_BYTES);
        slots
    }

    fn register(&self, index: usize, len: usize) -> Registration {
        let address = self.outbound(index);
        let range = MemoryRange { address, len, device: None, dmabuf: None, access: Access::Full };
        // SAFETY: the heap outlives every process.
        let registration = unsafe { self.registrar.register(range) }.unwrap();
        let old = self.registrations.borrow_mut()[index].replace(registration);
        old.inspect(|old| self.registrar.deregister(old.handle));
        registration
    }

    #[cfg(test)]
    pub fn close(&self) {
        self.registrations
            .take()
            .iter()
            .flatten()
            .for_each(|it| self.registrar.deregister(it.handle));
    }
}

impl BounceMemory for SimulatedSlots {
    fn outbound(&self, index: usize) -> usize {
        self.address + index * SLOT_BYTES
    }

    fn inbound(&self) -> (usize, usize) {
        (
            self.outbound(BouncePool::SLOTS),
            self.registrations.borrow()[BouncePool::SLOTS].unwrap().descriptor,
        )
    }

    fn renew(self: Arc<Self>, index: usize, then: OnRenewed) {
        self.heap.store(&[(self.outbound(index), SLOT_BYTES)], &[0; SLOT_BYTES]);
        then(Some(self.register(index, SLOT_BYTES).key));
    }
}

impl fmt::Debug for SimulatedSlots {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "slots at {:#x}", self.address)
    }
}
