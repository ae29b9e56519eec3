//! Fixed addresses over changing buffers.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Allocation, Allocator, Buffer, Cutoff, Mapping, Reservation};
use crate::device::{DeviceError, Memory, Result, Stream, Ticket, Timeline};
use crate::sys::logging;

/// Slots at fixed addresses, such as a captured graph needs, that show different buffers over time.
///
/// A large slot is remapped onto its buffer's pages. That is slow at any size, so a slot below the
/// [`Cutoff`] has pages of its own, a *shadow*, which is copied in and out on the stream.
///
/// ```no_run
/// # fn main() -> Result<(), slingrail::DeviceError> {
/// use std::sync::Arc;
/// use slingrail::vmm::{Allocator, Cutoff, Stream, Window};
///
/// let device = slingrail::Device::new(slingrail::Runtime::Hip, 0)?;
/// let (allocator, stream) = (Allocator::new(&device)?, Stream::new(&device)?);
/// let mut window = Window::new(&stream, &[256, 1 << 30], Cutoff::Automatic)?;
/// for _step in 0..3 {
///     let buffers = [allocator.allocate(256)?, allocator.allocate(1 << 30)?].map(Arc::new);
///     window.bind(&buffers)?;
///     // Launch a graph that uses `window.slot_address(0)` and `window.slot_address(1)`.
///     window.write_back()?;
/// }
/// stream.synchronize()?;
/// # Ok(()) }
/// ```
///
/// While an engine shares the window, it cannot be bound anew:
///
/// ```compile_fail,E0596
/// fn swap(registered: std::sync::Arc<slingrail::vmm::Window>) {
///     registered.bind(&[]);
/// }
/// ```
#[derive(Debug)]
pub struct Window {
    slots: Vec<Slot>,
    cutoff: usize,
    timeline: Timeline,
    /// `None` only during the drop.
    mapping: Option<Mapping>,
    /// The bound buffers: one for each slot, or none.
    bound: Vec<Arc<Buffer>>,
    /// Buffers of earlier binds, which copies on the stream may use until their ticket.
    retired: VecDeque<(Vec<Arc<Buffer>>, Ticket)>,
}

#[derive(Debug)]
struct Slot {
    address: usize,
    size: usize,
    shadow: Option<Arc<Allocation>>,
}

impl Window {
    /// Reserves a slot for each of `sizes`, none of them 0. Nothing is mapped until the first bind.
    pub fn new(stream: &Stream, sizes: &[usize], cutoff: Cutoff) -> Result<Self, DeviceError> {
        let allocator = Allocator::new(stream.device())?;
        let (support, cutoff) = (&allocator.support, cutoff.bytes(&allocator)?);
        let spans = sizes.iter().map(|&size| support.whole_granules(size));
        let spans = spans.collect::<Result<Vec<_>>>()?;
        let total = spans.iter().fold(0, |total: usize, &span| total.saturating_add(span));
        let mapping = Reservation::with(support.clone(), total)?.map(0, &[])?;

        let (mut slots, mut address) = (Vec::new(), mapping.address());
        for (&size, span) in sizes.iter().zip(spans) {
            let shadow = (size < cutoff).then(|| Allocation::with(support, size).map(Arc::new));
            slots.push(Slot { address, size, shadow: shadow.transpose()? });
            address += span;
        }
        Ok(Self {
            slots,
            cutoff,
            timeline: Timeline::new(stream.clone())?,
            mapping: Some(mapping),
            bound: Vec::new(),
            retired: VecDeque::new(),
        })
    }

    /// The size in bytes below which a slot is copied.
    pub fn cutoff(&self) -> usize {
        self.cutoff
    }

    /// The address of a slot, which never changes; `None` past the last slot.
    pub fn slot_address(&self, slot: usize) -> Option<usize> {
        self.slots.get(slot).map(|slot| slot.address)
    }

    /// Shows `buffers`, one of each slot's size, to the work queued on the stream from now on.
    ///
    /// If a slot has to be remapped, this first waits up to 10 s for the stream. Otherwise it only
    /// queues copies. The buffers are held for as long as the window or those copies use them.
    ///
    /// # Errors
    ///
    /// After a failure of the runtime, bind again before using the slots.
    pub fn bind(&mut self, buffers: &[Arc<Buffer>]) -> Result<(), DeviceError> {
        let slices = self.slices_for(buffers)?;
        self.timeline.stream().refuse_capture()?;
        let passed = self.timeline.mark()?;
        if self.mapping.as_ref().is_some_and(|mapping| mapping.would_unmap(&slices)) {
            self.timeline.wait(passed, Timeline::TIME_LIMIT)?;
        }
        self.retired.push_back((std::mem::take(&mut self.bound), passed));
        self.retired.retain(|&(_, ticket)| !self.timeline.has_passed(ticket));
        if let Some(mapping) = &mut self.mapping {
            mapping.remap(&slices)?;
        }
        self.bound = buffers.to_vec();
        self.copy_shadows(|slot, buffer| (slot, buffer))
    }

    /// Queues the copy of each shadow back to its buffer. Remapped slots need none.
    pub fn write_back(&self) -> Result<(), DeviceError> {
        self.timeline.stream().refuse_capture()?;
        self.copy_shadows(|slot, buffer| (buffer, slot))
    }

    fn slices_for(&self, buffers: &[Arc<Buffer>]) -> Result<Vec<Arc<Allocation>>> {
        let (device, count) = (self.timeline.stream().device(), self.slots.len());
        if buffers.len() != count {
            let reason = format!("{} buffers cannot fill {count} slots", buffers.len());
            return Err(DeviceError::invalid(reason));
        }
        let slice = |(index, (slot, buffer)): (usize, (&Slot, &Arc<Buffer>))| {
            let fits = buffer.size() == slot.size && buffer.device() == device;
            let slice = slot.shadow.as_ref().or(buffer.allocation()).filter(|_| fits);
            slice.cloned().ok_or_else(|| {
                DeviceError::invalid(format!(
                    "slot {index} takes {} bytes on {device}, not {} bytes on {}",
                    slot.size,
                    buffer.size(),
                    buffer.device()
                ))
            })
        };
        self.slots.iter().zip(buffers).enumerate().map(slice).collect()
    }

    /// `ends` turns the addresses of a slot and its buffer into a destination and a source.
    fn copy_shadows(&self, ends: fn(usize, usize) -> (usize, usize)) -> Result<()> {
        let shadowed = self.slots.iter().zip(&self.bound).filter(|(slot, _)| slot.shadow.is_some());
        let copies = shadowed.map(|(slot, buffer)| {
            let (to, from) = ends(slot.address, buffer.address());
            (to, from, slot.size)
        });
        // SAFETY: each end is one allocation, which is kept mapped until the stream has passed.
        unsafe { self.timeline.stream().copy_unsplit(copies) }
    }
}

// SAFETY: only `bind`, which takes `&mut self`, changes the mapping.
unsafe impl Memory for Window {
    fn address(&self) -> usize {
        self.mapping.as_ref().map_or(0, Mapping::address)
    }

    fn size(&self) -> usize {
        self.mapping.as_ref().map_or(0, Mapping::size)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        if let Err(error) = self.timeline.drain() {
            logging::warn!("leaking a window's memory, which may still be in use: {error}");
            let buffers = (std::mem::take(&mut self.bound), std::mem::take(&mut self.retired));
            std::mem::forget((self.mapping.take(), buffers));
        }
    }
}
