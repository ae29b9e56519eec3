//! Memory that is registered once, and handed out in parts.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use range_alloc::RangeAllocator;

use super::{Engine, Region};
use crate::device::Memory;
use crate::error::{Error, Result};
use crate::sys::sync::lock;

/// The alignment that GPU runtimes give their own allocations.
const ALIGNMENT: usize = 256;

/// Hands out parts of one registered buffer, so that taking one costs no registration, and peers
/// load one region's metadata for them all. Clones are the same heap.
///
/// The buffer can come from any of this crate's allocators.
///
/// ```no_run
/// # fn main() -> slingrail::Result<()> {
/// use slingrail::{Device, Engine, Heap, Runtime, vmm::Allocator};
///
/// let engine = Engine::new("decode", Default::default())?;
/// let buffer = Allocator::new(&Device::new(Runtime::Hip, 0)?)?.allocate(8 << 30)?;
/// let heap = Heap::new(&engine, buffer.into())?;
/// let slot = heap.take(64 << 20)?;
/// println!("peers write at {} in {:?}", slot.offset(), heap.region());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Heap(Arc<HeapInner>);

struct HeapInner {
    region: Region,
    /// In units of the alignment.
    free: Mutex<RangeAllocator<usize>>,
}

/// A part of a [`Heap`], which it keeps alive and registered.
///
/// Once dropped it can be handed out again at once, so transfers and kernels that use it have to
/// end first, the peers' included.
pub struct Slot {
    heap: Heap,
    units: Range<usize>,
    size: usize,
}

impl Heap {
    /// Registers `memory`.
    pub fn new(engine: &Engine, memory: Arc<impl Memory>) -> Result<Self> {
        let region = engine.register(memory)?;
        let free = Mutex::new(RangeAllocator::new(0..region.size() / ALIGNMENT));
        Ok(Self(Arc::new(HeapInner { region, free })))
    }

    /// The region in which all its slots lie.
    pub fn region(&self) -> &Region {
        &self.0.region
    }

    /// Takes `size` bytes of unspecified content, at an offset that is a multiple of 256.
    pub fn take(&self, size: usize) -> Result<Slot> {
        self.region().core.check_not_inherited()?;
        let taken = lock(&self.0.free).allocate_range(size.div_ceil(ALIGNMENT).max(1));
        let full = |error: range_alloc::RangeAllocationError<usize>| Error::HeapFull {
            asked: size,
            free: error.fragmented_free_length * ALIGNMENT,
        };
        Ok(Slot { units: taken.map_err(full)?, heap: self.clone(), size })
    }
}

impl Slot {
    /// The slot's offset in the heap's region and memory.
    pub fn offset(&self) -> usize {
        self.units.start * ALIGNMENT
    }
}

// SAFETY: the heap's region keeps the memory alive.
unsafe impl Memory for Slot {
    fn address(&self) -> usize {
        self.heap.region().address() + self.offset()
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if self.heap.region().core.check_not_inherited().is_ok() {
            lock(&self.heap.0.free).free_range(self.units.clone());
        }
    }
}

impl fmt::Debug for Heap {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "a heap of {:?}", self.region())
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} bytes at offset {} of {:?}", self.size, self.offset(), self.heap)
    }
}
