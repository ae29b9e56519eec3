//! A GPU whose copies move their bytes only as they end, and now and then end late.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use super::network::Network;
use crate::device::{DeviceError, Extent};
use crate::rail::Parcel;
use crate::route::LocalRegion;
use crate::worker::{GpuCopies, Packing};

const DEPTH: usize = 2;

struct PendingCopy {
    due: Duration,
    packing: Packing,
    pieces: Vec<(usize, usize)>,
    packed: *mut u8,
}

pub(super) struct SimulatedGpu {
    network: Rc<RefCell<Network>>,
    copies: VecDeque<PendingCopy>,
}

// SAFETY: a simulation never leaves the thread that made it.
unsafe impl Send for SimulatedGpu {}

impl SimulatedGpu {
    pub fn new(network: &Rc<RefCell<Network>>) -> Self {
        Self { network: network.clone(), copies: VecDeque::new() }
    }
}

impl GpuCopies for SimulatedGpu {
    fn serves(&self, _: &LocalRegion) -> bool {
        true
    }

    fn can_start(&self, _: &Parcel) -> bool {
        self.copies.len() < DEPTH
    }

    unsafe fn start(
        &mut self,
        packing: Packing,
        extents: &[Extent],
        packed: *mut u8,
    ) -> Result<(), DeviceError> {
        let pieces = extents.iter().map(|extent| (extent.address, extent.len)).collect();
        self.copies.push_back(PendingCopy {
            due: self.network.borrow_mut().due(),
            packing,
            pieces,
            packed,
        });
        Ok(())
    }

    fn poll(&mut self) -> Option<Result<(), DeviceError>> {
        let network = self.network.borrow();
        self.copies.front().filter(|copy| {
            network.gpus_hurry || network.now >= copy.due.max(network.gpus_stall_until)
        })?;
        let PendingCopy { packing, pieces, packed, .. } = self.copies.pop_front()?;
        // SAFETY: the promise made to `start`.
        let packed = unsafe {
            std::slice::from_raw_parts_mut(packed, pieces.iter().map(|(_, len)| len).sum())
        };
        match packing {
            Packing::Gather => packed.copy_from_slice(&network.heap.load(&pieces)),
            Packing::Scatter => network.heap.store(&pieces, packed),
        }
        Some(Ok(()))
    }
}
