//! A GPU whose copies move their bytes only as they end, and now and then end late.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use super::network::Network;
use crate::device::{DeviceError, Extent, Packed, Packing};
use crate::rail::MessageBuffer;
use crate::rail::device::{Mapped, NotPosted};
use crate::request::LocalRegion;
use crate::worker::GpuCopies;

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
#[derive(Default)]
pub(super) struct Unmappable {
    due: [Option<Duration>; 2],
}

impl Unmappable {
    pub fn post(&mut self, mapped: &Mapped, network: &mut Network) -> NotPosted {
        let due = &mut self.due[usize::from(mapped.is_brief)];
        if *due.get_or_insert_with(|| network.due()) > network.now {
            return NotPosted::Waiting;
        }
        *due = None;
        NotPosted::Declined("it is simulated".into())
    }
}
