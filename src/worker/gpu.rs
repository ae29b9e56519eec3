//! A worker's copies on a real GPU.

use std::collections::VecDeque;

use super::staging::GpuCopies;
use crate::device::{Copier, Device, DeviceError, Extent, Packed, Packing, Ticket};
use crate::rail::MessageBuffer;
use crate::request::LocalRegion;
use crate::sys::blocking::BlockingPool;

pub(crate) struct StreamCopies {
    /// `None` only during the drop.
    copier: Option<Copier>,
    /// Compiling the kernel takes a second and 150 MB, so that waits for the first pieces that need it.
    lacks_kernel: bool,
    tickets: VecDeque<Ticket>,
    blocking_pool: BlockingPool,
}

impl StreamCopies {
    /// This call can block on the device.
    pub fn new(device: &Device, blocking_pool: &BlockingPool) -> Result<Self, DeviceError> {
        let lacks_kernel = !device.has_compiled_kernel();
        let copier =
            if lacks_kernel { Copier::without_kernel(device) } else { Copier::new(device) };
        Ok(Self {
            copier: Some(copier?),
            lacks_kernel,
            tickets: VecDeque::new(),
            blocking_pool: blocking_pool.clone(),
        })
    }
}

impl GpuCopies for StreamCopies {
    fn serves(&self, region: &LocalRegion) -> bool {
        self.copier.as_ref().map(Copier::device) == region.device.as_ref()
    }

    fn can_start(&self, host: Option<&MessageBuffer>) -> bool {
        self.copier.as_ref().is_some_and(|copier| {
            host.is_none_or(|host| host.arena.is_ready_for(copier.device(), &self.blocking_pool))
                && (self.tickets.is_empty() || copier.has_room())
        })
    }

    unsafe fn start(
        &mut self,
        packing: Packing,
        extents: &[Extent],
        packed: Packed,
    ) -> Result<(), DeviceError> {
        let copier = self.copier.as_mut().ok_or_else(|| DeviceError::invalid("staging is off"))?;
        if self.lacks_kernel && Copier::wants_kernel(extents) {
            self.lacks_kernel = false;
            self.blocking_pool.start(copier.kernel_loader());
        }
        // SAFETY: the caller's promise.
        let ticket = unsafe { copier.start(packing, packed, extents) };
        ticket.map(|ticket| self.tickets.push_back(ticket))
    }

    fn poll(&mut self) -> Option<Result<(), DeviceError>> {
        let is_done = self.copier.as_mut()?.is_done(*self.tickets.front()?);
        (!matches!(is_done, Ok(false))).then(|| {
            self.tickets.pop_front();
            is_done.map(drop)
        })
    }
}

impl Drop for StreamCopies {
    /// Freeing pinned memory waits for every stream of the device, the model's included.
    fn drop(&mut self) {
        let copier = self.copier.take();
        self.blocking_pool.start(move || drop(copier));
    }
}
