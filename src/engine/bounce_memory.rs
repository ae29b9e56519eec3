//! A bounce pool's slots on a GPU, and their registrations.

use std::fmt;
use std::sync::{Arc, Mutex};

use super::registrations::{Registrations, Segment};
use crate::device::{Chunk, Device, DeviceBuffer, Memory};
use crate::fabric::Access;
use crate::rail::Registration;
use crate::request::{BounceMemory, BouncePool, OnRenewed};
use crate::sys::blocking::BlockingPool;
use crate::sys::sync::lock;
use crate::sys::warnings::Warnings;
use crate::wire::RemoteKey;

/// A Slingshot NIC carries this in 85 µs, which is several times what it costs to launch.
pub(super) const SLOT_BYTES: usize = 2 << 20;

/// The rail has closed, and its registrations with it, by the time that this is dropped.
pub(super) struct GpuSlots {
    /// The outbound slots, and then one buffer for all the inbound ones. Each outbound slot is an
    /// allocation of its own, since an rkey can cover what precedes its range in an allocation.
    buffers: Vec<DeviceBuffer>,
    /// The handle of each outbound slot's registration.
    handles: [Mutex<Option<usize>>; BouncePool::SLOTS],
    inbound_descriptor: usize,
    rail: Arc<Registrations>,
    blocking_pool: BlockingPool,
    warnings: Warnings,
}

impl GpuSlots {
    /// `None` if the NIC refuses GPU memory. It then refuses the application's too, which is reported.
    pub fn new(
        device: &Device,
        rail: &Arc<Registrations>,
        blocking_pool: &BlockingPool,
        warnings: &Warnings,
    ) -> Option<Self> {
        let mut slots = Self {
            buffers: Vec::new(),
            handles: Default::default(),
            inbound_descriptor: 0,
            rail: rail.clone(),
            blocking_pool: blocking_pool.clone(),
            warnings: warnings.clone(),
        };
        for count in [1; BouncePool::SLOTS].into_iter().chain([BouncePool::SLOTS]) {
            let buffer = DeviceBuffer::for_nic(device, count * SLOT_BYTES);
            slots.buffers.push(buffer.inspect_err(|error| slots.warn(error)).ok()?);
        }
        slots.inbound_descriptor =
            slots.register(BouncePool::SLOTS, Access::Private).ok()?.descriptor;
        rail.registrar.list_entries().inspect(|entries| entries.take_anyway(BouncePool::SLOTS));
        Some(slots)
    }

    fn warn(&self, error: &dyn fmt::Display) {
        self.warnings.once(format!("small pieces of GPU memory pass through the host: {error}"));
    }

    fn register(&self, index: usize, access: Access) -> Result<Registration, String> {
        let buffer = &self.buffers[index];
        let (base, len) = (buffer.address(), buffer.size());
        let segment =
            Segment { access, ..Segment::within(Chunk { base, len, vmm: false }, base, len) };
        // SAFETY: the buffer outlives the rail.
        unsafe { self.rail.register(&segment, Some(buffer.device())) }
    }

    fn renew_now(&self, index: usize) -> Result<RemoteKey, String> {
        let mut handle = lock(&self.handles[index]);
        handle.take().into_iter().for_each(|handle| self.rail.registrar.deregister(handle));
        self.buffers[index].write(0, &vec![0; SLOT_BYTES]).map_err(|error| error.to_string())?;
        let registration = self.register(index, Access::ReadOnly)?;
        *handle = Some(registration.handle);
        Ok(registration.key)
    }
}

impl BounceMemory for GpuSlots {
    fn outbound(&self, index: usize) -> usize {
        self.buffers[index].address()
    }

    fn inbound(&self) -> (usize, usize) {
        (self.buffers[BouncePool::SLOTS].address(), self.inbound_descriptor)
    }

    fn renew(self: Arc<Self>, index: usize, then: OnRenewed) {
        let blocking_pool = self.blocking_pool.clone();
        blocking_pool
            .start(move || then(self.renew_now(index).inspect_err(|error| self.warn(error)).ok()));
    }
}

impl Drop for GpuSlots {
    /// Freeing waits for every stream of the device, the model's included.
    fn drop(&mut self) {
        let buffers = std::mem::take(&mut self.buffers);
        self.blocking_pool.start(move || drop(buffers));
    }
}

impl fmt::Debug for GpuSlots {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.buffers.fmt(formatter)
    }
}
