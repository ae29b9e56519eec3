//! The kernel that gathers many small pieces into one contiguous buffer, or scatters them from it.
//!
//! The kernel reads its table, and packed bytes in host memory, straight from pinned memory.

use std::collections::VecDeque;

use super::driver::{Driver, Launch};
use super::error::{DeviceError, Result};
use super::host::HostAllocation;
use super::module::{LANES, Module, THREADS_PER_BLOCK};
use super::{Device, Ticket, Timeline};

const MAX_BYTES: usize = 2 << 20;
const MAX_PIECES: usize = 16_384;
/// Longer pieces are cut, so that no group of threads holds up the launch.
const MAX_ENTRY_BYTES: usize = 2048;
const TABLE_BYTES: usize = (MAX_PIECES + MAX_BYTES / MAX_ENTRY_BYTES) * size_of::<TableRow>();
/// Enough launches in the queue to keep the GPU busy.
const TABLES: usize = 4;

/// A piece of device memory, within one chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub address: usize,
    pub len: usize,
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
    /// The offset within the packed bytes.
    offset: u32,
    len: u32,
}

/// The loaded kernel and its tables. Its owner waits for the stream before dropping it.
#[derive(Debug)]
pub(super) struct Kernel {
    module: Module,
    /// The tables, oldest first, each with the ticket of the launch that last used it.
    tables: VecDeque<(HostAllocation, Ticket)>,
}

impl Kernel {
    /// `None` where the kernel cannot be compiled or loaded.
    pub fn load(device: &Device) -> Result<Option<Self>> {
        let Some(module) = Module::load(device, c"move_pieces")? else { return Ok(None) };
        let table = |_| Ok((HostAllocation::new(device, TABLE_BYTES)?, Ticket::default()));
        Ok(Some(Self { module, tables: (0..TABLES).map(table).collect::<Result<_>>()? }))
    }

    pub fn has_free_table(&self, timeline: &Timeline) -> bool {
        self.tables.front().is_some_and(|&(_, ticket)| timeline.has_passed(ticket))
    }

    /// Queues the copy of `pieces`, which hold `total` bytes (at least one), and returns its
    /// ticket.
    ///
    /// # Safety
    ///
    /// As for `Copier::start`, and the device can reach `packed`. After an error, the stream must be
    /// waited for before the next call.
    pub unsafe fn run(
        &mut self,
        driver: &dyn Driver,
        timeline: &mut Timeline,
        packing: Packing,
        packed: usize,
        pieces: &[Extent],
        total: usize,
    ) -> Result<Ticket> {
        if total > MAX_BYTES || pieces.len() > MAX_PIECES {
            return Err(DeviceError::invalid(format!(
                "{} pieces with {total} bytes exceed a copy's limit of {MAX_PIECES} with {MAX_BYTES}",
                pieces.len()
            )));
        }
        let table = self.free_table(timeline)?;
        // SAFETY: the GPU is done with this table, and the limits above make the entries fit.
        let count = unsafe { write_entries(table as *mut TableRow, pieces) };
        let (table, gathers) = (driver.device_address_of_host(table)?, packing == Packing::Gather);
        let launch = Launch {
            function: self.module.function,
            blocks: (count * LANES).div_ceil(THREADS_PER_BLOCK) as u32,
            threads: THREADS_PER_BLOCK as u32,
            arguments: [table as u64, count as u64, packed as u64, gathers.into(), 0, 0, 0, 0],
        };
        // SAFETY: the caller vouches for the pieces and the packed bytes; the rest is ours.
        unsafe { driver.launch(timeline.stream().handle(), launch) }?;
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
            None => HostAllocation::new(timeline.stream().device(), TABLE_BYTES)?,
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
    for &Extent { mut address, mut len } in pieces {
        while len > 0 {
            let part = len.min(MAX_ENTRY_BYTES);
            // SAFETY: the caller's promise.
            unsafe {
                table.add(count).write(TableRow {
                    address: address as u64,
                    offset,
                    len: part as u32,
                })
            };
            (count, offset, address, len) =
                (count + 1, offset + part as u32, address + part, len - part);
        }
    }
    count
}
