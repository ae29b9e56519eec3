//! A GPU whose copies move their bytes only as they end, and now and then end late.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use super::network::Network;
use crate::device::{DeviceError, Extent, Packed, Packing};
use crate::rail::MessageBuffer;
use crate::request::{Clock, Job, LocalRegion};
use crate::worker::{GpuCopies, Launched, Launcher, stream_for};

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

    fn can_start(&self, _: Option<&MessageBuffer>) -> bool {
        self.copies.len() < DEPTH
    }

    unsafe fn start(
        &mut self,
        packing: Packing,
        extents: &[Extent],
        packed: Packed,
    ) -> Result<(), DeviceError> {
        let (Packed::Host(packed) | Packed::Device(packed)) = packed;
        let pieces = extents.iter().map(|extent| (extent.address, extent.len)).collect();
        self.copies.push_back(PendingCopy {
            due: self.network.borrow_mut().due(),
            packing,
            pieces,
            packed: packed as _,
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

/// A GPU that is slow to map a peer's memory, and then fails to. Mapping itself is tested on the
/// simulated ROCm. This only tests that mapped slices fall back to another mode.
pub(super) struct Unmappable {
    network: Rc<RefCell<Network>>,
    due: [Option<Duration>; 2],
}

// SAFETY: a simulation never leaves the thread that made it.
unsafe impl Send for Unmappable {}

impl Unmappable {
    pub fn new(network: &Rc<RefCell<Network>>) -> Self {
        Self { network: network.clone(), due: [None; 2] }
    }
}

impl Launcher for Unmappable {
    fn serves(&self, _: &LocalRegion) -> bool {
        true
    }

    unsafe fn launch(&mut self, job: &Job, _: Range<u64>, _: Clock) -> Launched {
        let (network, due) = (&mut *self.network.borrow_mut(), &mut self.due[stream_for(job)]);
        if *due.get_or_insert_with(|| network.due()) > network.now {
            return Launched::Waiting;
        }
        *due = None;
        Launched::Declined("it is simulated".into())
    }

    fn poll(&mut self, _: usize) -> Option<Result<(), DeviceError>> {
        None
    }
}
