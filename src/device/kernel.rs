//! The kernel that moves many small pieces between their places and one contiguous buffer.

use std::collections::VecDeque;

use super::driver::{CopyKind, Driver, Launch};
use super::error::{DeviceError, Result};
use super::host::HostAllocation;
use super::module::{LANES, Module, THREADS_PER_BLOCK};
use super::{DeviceBuffer, Stream, Ticket, Timeline};
use crate::memory::Memory;

const MAX_HOST_BYTES: usize = 1 << 20;
const MAX_DEVICE_BYTES: usize = 2 << 20;
const MAX_PIECES: usize = 16_384;
/// Longer pieces are cut, so that no group of threads holds up the launch.
const MAX_ENTRY_BYTES: usize = 2048;
const TABLE_BYTES: usize = (MAX_PIECES + MAX_DEVICE_BYTES / MAX_ENTRY_BYTES) * size_of::<TableRow>();
/// Enough launches in the queue to keep the GPU busy.
const TABLES: usize = 4;

/// A piece of device memory, within one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub address: usize,
    pub len: usize,
}

/// Where the packed bytes lie.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Packed {
    Host(usize),
    Device(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Packing {
    /// From the pieces to the packed bytes.
    Gather,
    Scatter,
}

/// A row of the kernel's table.
#[repr(C)]
struct TableRow {
    address: u64,
    /// Within the staging buffer.
    offset: u32,
    len: u32,
}

/// The loaded kernel and its working memory. Its owner waits for the stream before dropping it.
#[derive(Debug)]
pub(super) struct Kernel {
    module: Module,
    /// The packed bytes, then the table. One serves every call, since a stream runs them in turn.
    staging: DeviceBuffer,
    /// Tables on the host, oldest first, each with the ticket of the call that last used it.
    tables: VecDeque<(HostAllocation, Ticket)>,
}

impl Kernel {
    /// `None` where the kernel cannot be compiled or loaded.
    pub fn load(stream: &Stream) -> Result<Option<Self>> {
        let device = stream.device();
        let Some(module) = Module::load(device, c"move_pieces")? else { return Ok(None) };
        let staging = DeviceBuffer::on(stream.clone(), MAX_HOST_BYTES + TABLE_BYTES)?;
        let table = |_| Ok((HostAllocation::new(device, TABLE_BYTES)?, Ticket::default()));
        let tables = (0..TABLES).map(table).collect::<Result<_>>()?;
        Ok(Some(Self { module, staging, tables }))
    }

    pub fn has_free_table(&self, timeline: &Timeline) -> bool {
        self.tables.front().is_some_and(|&(_, ticket)| timeline.has_passed(ticket))
    }

    /// Queues the move of `pieces`, which hold `total` bytes and at least one, and marks its end.
    ///
    /// # Safety
    ///
    /// As for `Copier::start`. After an error, the stream must be waited for before the next call.
    pub unsafe fn run(
        &mut self,
        driver: &dyn Driver,
        timeline: &mut Timeline,
        packing: Packing,
        packed: Packed,
        pieces: &[Extent],
        total: usize,
    ) -> Result<Ticket> {
        let staging = self.staging.address();
        let (on_device, host, limit) = match packed {
            Packed::Host(host) => (staging, Some(host), MAX_HOST_BYTES),
            Packed::Device(address) => (address, None, MAX_DEVICE_BYTES),
        };
        if total > limit || pieces.len() > MAX_PIECES {
            return Err(DeviceError::invalid(format!(
                "{} pieces with {total} bytes exceed a copy's limit of {MAX_PIECES} with {limit}",
                pieces.len()
            )));
        }
        let table = self.free_table(timeline)?;
        // SAFETY: the GPU is done with this table, and the limits above make the entries fit.
        let count = unsafe { write_entries(table as *mut TableRow, pieces) };

        let (stream, device_table) = (timeline.stream().handle(), staging + MAX_HOST_BYTES);
        let gather = packing == Packing::Gather;
        let launch = Launch {
            function: self.module.function,
            blocks: (count * LANES).div_ceil(THREADS_PER_BLOCK) as u32,
            threads: THREADS_PER_BLOCK as u32,
            arguments: [device_table as u64, count as u64, on_device as u64, gather.into(), 0, 0],
        };
        // SAFETY: the caller vouches for the pieces and the host range; the rest is ours.
        unsafe {
            driver.copy(
                stream,
                CopyKind::ToDevice,
                device_table,
                table,
                count * size_of::<TableRow>(),
            )?;
            if let Some(host) = host.filter(|_| !gather) {
                driver.copy(stream, CopyKind::ToDevice, staging, host, total)?;
            }
            driver.launch(stream, launch)?;
            if let Some(host) = host.filter(|_| gather) {
                driver.copy(stream, CopyKind::ToHost, host, staging, total)?;
            }
        }
        let ticket = timeline.mark_with(driver)?;
        if let Some((_, busy_until)) = self.tables.back_mut() {
            *busy_until = ticket;
        }
        Ok(ticket)
    }

    /// Puts a table that the GPU has finished with, or a new one, last in the queue.
    fn free_table(&mut self, timeline: &Timeline) -> Result<usize> {
        let oldest_is_free = self.has_free_table(timeline);
        let table = match oldest_is_free.then(|| self.tables.pop_front()).flatten() {
            Some((table, _)) => table,
            None => HostAllocation::new(self.staging.device(), TABLE_BYTES)?,
        };
        let address = table.address();
        self.tables.push_back((table, timeline.latest()));
        Ok(address)
    }
}

/// Returns the number of entries.
///
/// # Safety
///
/// `table` must have room for them.
unsafe fn write_entries(table: *mut TableRow, pieces: &[Extent]) -> usize {
    let (mut count, mut offset) = (0, 0);
    for piece in pieces {
        for start in (0..piece.len).step_by(MAX_ENTRY_BYTES) {
            let len = MAX_ENTRY_BYTES.min(piece.len - start) as u32;
            let entry = TableRow { address: (piece.address + start) as u64, offset, len };
            // SAFETY: the caller's promise.
            unsafe { table.add(count).write(entry) };
            count += 1;
            offset += len;
        }
    }
    count
}
