//! Layer 4: allocation within a budget, with frees that follow a stream.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use crossbeam::queue::SegQueue;

use super::{Allocator, Mapping};
use crate::device::{Device, DeviceError, Memory, Result, Stream, Ticket, Timeline};
use crate::sys::logging;

/// How much physical memory a [`Pool`] may hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Budget {
    /// This many bytes.
    Bytes(usize),
    /// This share of the device's memory, from 0 to 1.
    Fraction(f64),
}

/// Allocates on one device within a budget, and frees in the order of one stream.
///
/// A freed block is *pending*: it stays mapped until the stream has finished all that was queued
/// before the free. A request of the same size, once rounded, takes a pending block at once and at
/// the same address, since new work on the stream comes after the old.
///
/// Clones are the same pool. It ends with its last clone or block, whose drop waits up to 10 s for
/// the stream.
///
/// A NIC does not follow the stream. Before a transfer uses a block, [synchronise](Stream::synchronize).
///
/// ```no_run
/// # fn main() -> Result<(), slingrail::DeviceError> {
/// use slingrail::vmm::{Budget, Pool, Stream};
/// use slingrail::{Device, Memory, Runtime};
///
/// let stream = Stream::new(&Device::new(Runtime::Hip, 0)?)?;
/// let pool = Pool::new(&stream, Budget::Fraction(0.5))?;
/// let block = pool.allocate(64 << 20)?;
/// let address = block.address();
/// // Launch kernels on `stream.as_raw()`, then free without waiting for them.
/// pool.free(block)?;
/// assert_eq!(pool.allocate(64 << 20)?.address(), address);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

/// Memory from a [`Pool`]. It goes back there when dropped, which for an `Arc` that an engine shares
/// is after its last registration and transfer.
#[derive(Debug)]
pub struct Block {
    /// `None` in an empty block.
    mapping: Option<Mapping>,
    size: usize,
    pool: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    allocator: Allocator,
    stream: Stream,
    budget: usize,
    /// Blocks dropped since the stream was last marked. A drop may happen on an engine's thread,
    /// which must neither wait for the lock nor touch the application's stream.
    dropped: SegQueue<Mapping>,
    state: Mutex<PoolState>,
}

#[derive(Debug)]
struct PoolState {
    timeline: Timeline,
    /// Freed blocks, oldest first. The newest have no ticket until the stream can be marked.
    pending: VecDeque<(Mapping, Option<Ticket>)>,
    used: usize,
}

impl Pool {
    /// A pool on the stream's device.
    pub fn new(stream: &Stream, budget: Budget) -> Result<Self, DeviceError> {
        let device = stream.device();
        let budget = match budget {
            Budget::Bytes(bytes) => bytes,
            Budget::Fraction(share) if (0.0..=1.0).contains(&share) => {
                (device.enter(|driver| driver.total_memory())? as f64 * share) as usize
            }
            Budget::Fraction(share) => {
                let reason = format!("a budget's fraction must be from 0 to 1, not {share}");
                return Err(DeviceError::invalid(reason));
            }
        };
        let allocator = Allocator::new(device)?;
        let timeline = Timeline::new(stream.clone())?;
        let state = Mutex::new(PoolState { timeline, pending: VecDeque::new(), used: 0 });
        let (stream, dropped) = (stream.clone(), SegQueue::new());
        Ok(Self(Arc::new(Shared { allocator, stream, budget, dropped, state })))
    }

    /// The device on which the pool allocates.
    pub fn device(&self) -> &Device {
        self.0.stream.device()
    }

    /// The stream that orders the pool's frees.
    pub fn stream(&self) -> &Stream {
        &self.0.stream
    }

    /// The budget in bytes.
    pub fn budget(&self) -> usize {
        self.0.budget
    }

    /// The physical bytes that the pool holds, in live and pending blocks.
    pub fn used(&self) -> usize {
        self.0.checked_state().map_or(0, |state| state.used)
    }

    /// The physical bytes of pending blocks.
    pub fn pending(&self) -> usize {
        self.0.checked_state().map_or(0, |state| state.pending_bytes())
    }

    /// Allocates `size` bytes of unspecified content. An empty block has address 0.
    ///
    /// If only pending blocks are in the way, this waits for them: up to 10 s for each.
    ///
    /// # Errors
    ///
    /// [`DeviceError::OverBudget`] if live blocks leave no room; [`DeviceError::TimedOut`] if the
    /// stream makes no progress.
    pub fn allocate(&self, size: usize) -> Result<Block, DeviceError> {
        self.device().runtime().check_not_inherited()?;
        let mapping = (size > 0).then(|| self.0.take(size)).transpose()?;
        Ok(Block { mapping, size, pool: self.0.clone() })
    }

    /// Drops a block, or one `Arc` of it, and marks the stream. Never waits for the GPU.
    ///
    /// A plain drop is just as safe. The mark is then made by the pool's next call.
    pub fn free(&self, block: impl Into<Arc<Block>>) -> Result<(), DeviceError> {
        let block = block.into();
        let home = block.pool.clone();
        drop(block);
        home.checked_state()?.mark()
    }

    /// Gives the pending blocks that the stream has passed back to the device. Never waits.
    pub fn reclaim(&self) -> Result<(), DeviceError> {
        self.0.checked_state()?.reclaim()
    }
}

impl Shared {
    /// Fails in a forked child, where the lock may be held forever.
    fn checked_state(&self) -> Result<MutexGuard<'_, PoolState>> {
        self.stream.device().runtime().check_not_inherited().map(|()| self.state())
    }

    fn state(&self) -> MutexGuard<'_, PoolState> {
        let mut state = crate::sys::sync::lock(&self.state);
        let dropped = std::iter::from_fn(|| self.dropped.pop());
        state.pending.extend(dropped.map(|mapping| (mapping, None)));
        state
    }

    /// Waits without the lock, so that frees on other threads never wait for the GPU.
    fn take(&self, size: usize) -> Result<Mapping> {
        let requested = self.allocator.support.round_up(size)?;
        loop {
            let mut state = self.state();
            if let Some(mapping) = self.try_take(&mut state, requested)? {
                return Ok(mapping);
            }
            let oldest = state.pending.front().and_then(|&(_, ticket)| ticket);
            let oldest = oldest.ok_or_else(Stream::capturing)?;
            drop(state);
            Timeline::wait_until(self.stream.device(), Timeline::TIME_LIMIT, || {
                self.state().timeline.poll(oldest)
            })?;
        }
    }

    /// `None` if pending blocks are in the way.
    fn try_take(&self, state: &mut PoolState, requested: usize) -> Result<Option<Mapping>> {
        if let Some(mapping) = state.reuse(requested) {
            return Ok(Some(mapping));
        }
        state.reclaim()?;
        let live = state.used - state.pending_bytes();
        if requested > self.budget - live {
            return Err(DeviceError::OverBudget { requested, used: live, budget: self.budget });
        }
        if requested > self.budget - state.used {
            return Ok(None);
        }
        match self.allocator.map(requested) {
            // The device can be full before the budget is.
            Err(DeviceError::OutOfMemory { .. }) if !state.pending.is_empty() => Ok(None),
            Err(error) => Err(error),
            Ok(mapping) => {
                state.used += requested;
                Ok(Some(mapping))
            }
        }
    }
}

impl PoolState {
    fn pending_bytes(&self) -> usize {
        self.pending.iter().map(|(mapping, _)| mapping.size()).sum()
    }

    fn reuse(&mut self, size: usize) -> Option<Mapping> {
        let index = self.pending.iter().position(|(mapping, _)| mapping.size() == size)?;
        self.pending.remove(index).map(|(mapping, _)| mapping)
    }

    /// Gives a ticket to the blocks that lack one, unless it would end up in a captured graph.
    fn mark(&mut self) -> Result<()> {
        let unmarked = matches!(self.pending.back(), Some((_, None)));
        if unmarked && !self.timeline.stream().is_capturing()? {
            let mark = Some(self.timeline.mark()?);
            let newest = self.pending.iter_mut().rev().map(|(_, ticket)| ticket);
            newest.take_while(|ticket| ticket.is_none()).for_each(|ticket| *ticket = mark);
        }
        Ok(())
    }

    fn reclaim(&mut self) -> Result<()> {
        self.mark()?;
        while let Some(&(ref mapping, Some(ticket))) = self.pending.front()
            && self.timeline.has_passed(ticket)
        {
            self.used -= mapping.size();
            self.pending.pop_front();
        }
        Ok(())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let mut state = self.state();
        if !state.pending.is_empty()
            && let Err(error) = state.timeline.drain()
        {
            logging::warn!("leaking a pool's blocks, which may still be in use: {error}");
            std::mem::forget(std::mem::take(&mut state.pending));
        }
    }
}

impl Block {
    /// The device that holds the block.
    pub fn device(&self) -> &Device {
        self.pool.stream.device()
    }

    /// Copies `bytes` in at `offset` on the pool's stream, and waits for that stream.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), DeviceError> {
        self.pool.stream.write(self, offset, bytes)
    }

    /// Fills `bytes` from `offset` on the pool's stream, and waits for that stream.
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), DeviceError> {
        self.pool.stream.read(self, offset, bytes)
    }
}

// SAFETY: the range lies in a mapping that does not change, and is not handed on, before the drop.
unsafe impl Memory for Block {
    fn address(&self) -> usize {
        self.mapping.as_ref().map_or(0, Mapping::address)
    }

    fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Some(mapping) = self.mapping.take() {
            self.pool.dropped.push(mapping);
        }
    }
}
